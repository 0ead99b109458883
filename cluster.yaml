# An autoscaling GPU cluster on AWS: one small head, and 0 to 8 GPU workers.
# From the top of the repository:  ray up cluster.yaml
# docs/cluster.md lists the two instance profiles to create first.
cluster_name: shardscan
max_workers: 8
upscaling_speed: 8.0 # a scan asks for all of its workers at once
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2 # keep it beside the data's bucket
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: { CPU: 0 } # it runs the driver, and no worker
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: { Name: shardscan-head }
      # Ray's default image has a driver too old for this torch.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 150, VolumeType: gp3 }
  gpu:
    min_workers: 0
    max_workers: 8
    # A scan reads these to learn that GPUs can be had while none is up.
    resources: { CPU: 16, GPU: 1 }
    node_config:
      InstanceType: g6e.4xlarge # one L40S, and 16 cores to decode for it
      IamInstanceProfile: { Name: shardscan-worker }
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: { MarketType: spot } # a lost node costs only its unfinished units

file_mounts:
  ~/shardscan/pyproject.toml: pyproject.toml
  ~/shardscan/README.md: README.md
  ~/shardscan/scanner: scanner
cluster_synced_files: []
rsync_exclude: ["**/__pycache__"]

initialization_commands: []
setup_commands:
  # torch.compile needs a C compiler. uv brings the Python that Ubuntu lacks, with its headers.
  - sudo apt-get -o DPkg::Lock::Timeout=600 update
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -y build-essential pipx
  # Ray refuses a node whose Python patch version or Ray version differs from the head's, so both
  # are pinned. `ray up` replaces the environment of a running head that has another Python.
  - >-
    version=3.14.11; test "$(~/venv/bin/python --version)" = "Python $version"
    || pipx run uv venv --clear --seed --python $version ~/venv
  - grep -q venv/bin ~/.bashrc || echo 'export PATH="$HOME/venv/bin:$PATH"' >> ~/.bashrc
  # torch and open_clip are pinned so that nodes that join later compute the same scores.
  - >-
    ~/venv/bin/pip install "$HOME/shardscan[s3]" boto3
    "ray[default]==2.61.0" torch==2.16.0 open-clip-torch==4.3.0
head_setup_commands: []
worker_setup_commands:
  - ~/venv/bin/shardscan download ViT-L-14
  - ~/venv/bin/shardscan download ViT-B-32

# The dashboard takes jobs, so it listens on loopback only. Reach it with `ray dashboard`.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
