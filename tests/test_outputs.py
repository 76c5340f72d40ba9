import json
import os
import posixpath
import subprocess
import sys

import pytest

from dasknewton import formats, locations, outputs


def write_output(target, kind, text="new", **options):
    with outputs.write_atomically(target, kind, **options) as temporary_path:
        files = {temporary_path: text}
        if kind != "file":
            metadata = json.dumps({"attributes": {**formats.build_format_attributes(kind), "text": text}})
            files = {f"{temporary_path}/zarr.json": metadata, f"{temporary_path}/{text}/zarr.json": "{}"}
        for path, content in files.items():
            locations.make_directories(posixpath.dirname(path))
            with locations.open_for_writing(path) as file:
                file.write(content.encode())


@pytest.fixture(params=["local", "url"])
def directory(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"


def list_files(directory):
    filesystem, path = locations.resolve_location(directory)
    return sorted(name.removeprefix(path + "/") for name in filesystem.find(path))


def test_directory_replaces_output_of_same_kind(directory):
    write_output(f"{directory}/deep/m.zarr", "model", "old")
    write_output(f"{directory}/deep/m.zarr", "model")
    assert formats.read_attributes(f"{directory}/deep/m.zarr", "model")["text"] == "new"
    assert list_files(directory) == ["deep/m.zarr/new/zarr.json", "deep/m.zarr/zarr.json"]


@pytest.mark.parametrize("kind", ["file", "model"])
def test_interrupted_write_keeps_previous_output(directory, kind):
    write_output(f"{directory}/out", kind, "old")
    expected = list_files(directory)
    with pytest.raises(KeyboardInterrupt), outputs.write_atomically(f"{directory}/out", kind) as temporary_path:
        locations.write_bytes(temporary_path, b"partial")
        raise KeyboardInterrupt
    assert list_files(directory) == expected


@pytest.mark.parametrize(("existing_kind", "kind"), [("store", "model"), ("file", "model"), ("model", "file")])
def test_output_of_other_kind_is_not_replaced(directory, existing_kind, kind):
    write_output(f"{directory}/out", existing_kind)
    with pytest.raises((FileExistsError, IsADirectoryError)):
        outputs.check_output(f"{directory}/out", kind)


@pytest.mark.parametrize("kind", ["file", "model"])
def test_existing_output_requires_overwrite(directory, kind):
    write_output(f"{directory}/out", kind, overwrite=False)
    with pytest.raises(FileExistsError, match="`overwrite`"):
        write_output(f"{directory}/out", kind, overwrite=False)


def test_unrelated_files_are_not_replaced(tmp_path):
    write_output(tmp_path / "m", "model")
    (tmp_path / "m" / "notes.txt").write_text("notes")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        write_output(tmp_path / "m", "model")
    with pytest.raises(FileExistsError, match="not a dasknewton model"):
        write_output(tmp_path, "model")
    with pytest.raises(FileExistsError, match="inside the model"):
        write_output(tmp_path / "m" / "report.html", "file")
    with pytest.raises(NotADirectoryError):
        write_output(tmp_path / "m" / "notes.txt" / "x", "file")


@pytest.mark.parametrize("input_location", ["parts/data.csv", "parts", "parts/*.csv", "p*", "links"])
@pytest.mark.parametrize("target", ["parts/data.csv", "links/link.csv", "hard.csv", "links/../parts/data.csv"])
def test_input_is_not_replaced_under_any_name(write_file, input_location, target):
    path = write_file("rows", "parts/data.csv")
    os.mkdir("links")
    os.symlink("../parts/data.csv", "links/link.csv")
    os.link(path, "hard.csv")
    with pytest.raises(FileExistsError, match="destroy the input"):
        write_output(target, "file", inputs=[input_location])


@pytest.mark.parametrize(
    ("input_name", "target_name", "is_refused"),
    [
        ("parts", "parts/out.csv", True),
        ("parts", "parts/new/out.parquet", True),
        ("parts/*.csv", "parts/out.csv", True),
        ("p*", "predictions/out.csv", True),
        ("parts/*.csv", "parts/out.parquet", False),
        ("parts/a.csv", "parts/out.csv", False),
        ("parts", "parts/model.report.html", False),
        ("parts", "parts-out.csv", False),
    ],
)
def test_output_is_refused_if_input_would_include_it(directory, input_name, target_name, is_refused):
    write_output(f"{directory}/parts/a.csv", "file")
    target, inputs = f"{directory}/{target_name}", [f"{directory}/{input_name}"]
    if is_refused:
        with pytest.raises(FileExistsError, match="would later be read"):
            write_output(target, "file", inputs=inputs)
    else:
        write_output(target, "file", inputs=inputs)
    assert locations.path_exists(target) != is_refused


def test_replaced_file_keeps_permissions(tmp_path):
    write_output(tmp_path / "out", "file", "old")
    (tmp_path / "out").chmod(0o600)
    write_output(tmp_path / "out", "file")
    assert ((tmp_path / "out").stat().st_mode & 0o777, (tmp_path / "out").read_text()) == (0o600, "new")


def test_temporary_directory_of_dead_process_is_removed(tmp_path):
    script = "import os, sys, dasknewton.outputs as o\nwith o.write_atomically(sys.argv[1], 'file'): os._exit(1)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "out"], check=False)
    assert [path.name[:8] for path in tmp_path.iterdir()] == [".partial"]
    write_output(tmp_path / "out", "file")
    assert os.listdir(tmp_path) == ["out"]


def test_read_attributes_names_absent_output_wrong_kind_and_newer_version(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="no model"):
        formats.read_attributes(tmp_path / "m", "model")
    with monkeypatch.context() as patch:
        patch.setitem(formats.FORMAT_VERSIONS, "model", formats.FORMAT_VERSIONS["model"] + 1)
        write_output(tmp_path / "m", "model")
    with pytest.raises(ValueError, match="model, not a store"):
        formats.read_attributes(tmp_path / "m", "store")
    with pytest.raises(ValueError, match="upgrade"):
        formats.read_attributes(tmp_path / "m", "model")


def test_missing_bucket_is_not_created(s3_client):
    with pytest.raises(FileNotFoundError, match="s3://absent/m"):
        outputs.check_output("s3://absent/m", "model")
    locations.make_directories("s3://absent/m")
    assert [bucket["Name"] for bucket in s3_client.list_buckets()["Buckets"]] == ["bucket"]


def test_output_replaces_s3_directory_marker(s3_client):
    s3_client.put_object(Bucket="bucket", Key="m/", Body=b"")
    write_output("s3://bucket/m", "model")
    assert list_files("s3://bucket") == ["m/new/zarr.json", "m/zarr.json"]
