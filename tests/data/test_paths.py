"""Resolution of image paths, and their confinement to the allowed directories."""

import unicodedata

from benchmarks.layouts import write_files
from tests.layouts import read_dataset, read_samples
from tests.support import encode_image, make_image

IMAGE_A, IMAGE_B = (encode_image(make_image(seed)) for seed in range(2))


def test_paths_outside_the_roots_and_urls_are_not_read(tmp_path, unused_server_address):
    data = tmp_path / "data"
    composed_name = "café.jpg"
    write_files(tmp_path, {"data/in.jpg": IMAGE_A, "data2/out.jpg": IMAGE_B, "out.jpg": IMAGE_B})
    write_files(data, {unicodedata.normalize("NFD", composed_name): IMAGE_A})
    (data / "link.jpg").symlink_to("../data2/out.jpg")
    (data / "linked").symlink_to("../data2")
    data_paths = [
        "in.jpg",
        f"{data}/in.jpg",
        f"file://{data}/in.jpg",
        "no/../in.jpg",
        composed_name,
    ]
    image_root_paths = [
        "../data2/out.jpg",
        f"{tmp_path}/data2/out.jpg",
        "link.jpg",
        "linked/out.jpg",
    ]
    rejected_paths = {
        "../out.jpg": "outside_root",
        "..\\out.jpg": "outside_root",
        "C:\\photos\\a.jpg": "outside_root",
        f"http://{unused_server_address}/a.jpg": "url",
        "memory://bucket/a.jpg": "url",
        f"simplecache::file://{tmp_path}/out.jpg": "url",
        "data:image/png;base64,AAAA": bytes(3),
        "absent.jpg": "not_found",
        "in.jpg/a.jpg": "not_found",
        "a\0.jpg": "not_found",
        "a" * 999: "not_found",
        "": "empty",
        None: "missing",
    }
    write_files(data, {"a.parquet": {"image": [*data_paths, *image_root_paths, *rejected_paths]}})
    for image_root, expected_image in ((None, "outside_root"), (f"{tmp_path}/data2", IMAGE_B)):
        rows = read_dataset(data / "a.parquet", image_root=image_root)[1]
        assert [row.image for row in rows] == [IMAGE_A] * 5 + [expected_image] * 4 + [
            *rejected_paths.values()
        ]


def test_hugging_face_cache_is_read_through_its_links(tmp_path):
    write_files(tmp_path / "blobs", {"1": "file_name\na.jpg\n", "2": IMAGE_A})
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    (snapshot / "metadata.csv").symlink_to("../../blobs/1")
    (snapshot / "a.jpg").symlink_to("../../blobs/2")
    assert read_samples(snapshot) == [("a.jpg", IMAGE_A, None)]
