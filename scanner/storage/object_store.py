"""Passes fsspec's S3 settings to the libraries that use Rust's object_store instead."""

from fsspec.asyn import sync

from scanner.storage.location import Location


def get_object_store_options(location: Location) -> dict[str, str]:
    """Return the `storage_options` with which deltalake and Lance access `location`.

    Those libraries read neither fsspec's configuration nor every kind of AWS profile. For another
    protocol than S3, they find their own credentials.
    """
    if location.protocol != "s3":
        return {}
    filesystem = location.filesystem
    client = filesystem.s3
    options = {"aws_region": client.meta.region_name}
    if not (endpoint := client.meta.endpoint_url).endswith(".amazonaws.com"):
        options |= {"aws_endpoint": endpoint, "allow_http": "true"}
    elif not filesystem.anon:  # botocore follows a redirect to the bucket's region
        response = filesystem.call_s3("head_bucket", Bucket=location.url.split("/")[2])
        options["aws_region"] = response.get("BucketRegion", options["aws_region"])
    if filesystem.anon:
        return options | {"aws_skip_signature": "true"}
    credentials = sync(filesystem.loop, client._get_credentials().get_frozen_credentials)
    options |= {
        "aws_access_key_id": credentials.access_key,
        "aws_secret_access_key": credentials.secret_key,
        "aws_session_token": credentials.token,
    }
    return {name: value for name, value in options.items() if value}
