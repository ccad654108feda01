"""Images that earlier releases stored. Each test pulls one, and cuts its records to what a release wrote."""

import base64
import gzip
import json
import re
import signal
import time

import pytest
from support import eventually, images
from support.host import STATE
from support.images import entry, tar_of
from support.services import Registry, password_auth

HELLO = tar_of(entry("hello", "hi\n"))
# It has no entry for /tmp, which the base layer opens to all.
IMPLIES_TMP = tar_of(entry("tmp/note", "hi\n"))
CONFIG = {
    "Env": ["FROM=the image"],
    "ExposedPorts": {"8000/tcp": {}},
    "Volumes": {"/data": {}},
    "Healthcheck": {"Test": ["CMD-SHELL", "true"], "Interval": 10**8},
}
HAS_VOLUME = "test -d /data && echo volume; echo $FROM"
WHOLE, CUT = ["volume", "the image"], ["the image"]
UNKNOWN = "without its ports, volumes and health check"
FIRST_KEYS = "reference", "stamp", "id", "config", "diff_ids", "stored", "credentials", "format"
FIRST_CONFIG_KEYS = "Env", "Entrypoint", "Cmd", "User", "WorkingDir", "StopSignal"
LAYER_KEYS = "size", "provenances", "format"


@pytest.fixture(scope="module")
def registry(_shared_host):
    return Registry(_shared_host, 5000)


@pytest.fixture(scope="module")
def app(registry, base_layer):
    return registry.push_layers("app", [base_layer, HELLO], CONFIG)


@pytest.fixture(autouse=True)
def _empty_store(_shared_host, app):
    yield
    _shared_host.sh(f"rm -rf {STATE}/images")


def files(host, pattern):
    return list(host.path(f"{STATE}/images").glob(pattern))


def keep_keys(path, keys, config_keys=None):
    record = json.loads(path.read_text())
    if config_keys:
        record["config"] = {key: record["config"][key] for key in config_keys}
    path.write_text(json.dumps({key: record[key] for key in keys}))


def as_the_second_release_stored_them(host):
    for path in files(host, "names/*/image.json"):
        keep_keys(path, (*FIRST_KEYS, "corrections"))
    for path in files(host, "layers/*/layer.json"):
        keep_keys(path, LAYER_KEYS)


def stored_by_the_first_release(host, reference):
    host.says(reference, ":")
    as_the_second_release_stored_them(host)
    for path in files(host, "names/*/image.json"):
        keep_keys(path, FIRST_KEYS, FIRST_CONFIG_KEYS)
    host.sh(f"cd {STATE}/images; rm -rf layers/folders-* layers/*/implied used names/*/used")
    return reference


def quietly(host, image, script, *flags):
    result = host.run(image, script, *flags)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def with_a_warning(host, image, script, *flags, saying):
    result = host.run(image, script, *flags)
    assert result.returncode == 0, result.stderr
    for phrase in (*saying, f"`gpuexec image pull {image}`"):
        assert phrase in result.stderr
    return result.stdout.splitlines()


def test_the_first_use_fetches_only_the_config_and_later_ones_nothing(host, registry, app):
    stored_by_the_first_release(host, app)
    [before], downloads = host.json("image", "ls")["images"], registry.blob_downloads()
    assert quietly(host, app, HAS_VOLUME) == WHOLE
    assert quietly(host, app, HAS_VOLUME, "--pull=never") == WHOLE
    assert registry.blob_downloads() == downloads + 1
    [after] = host.json("image", "ls")["images"]
    assert after | {"last_used": 0} == before | {"last_used": 0}


def test_the_first_use_publishes_the_ports_and_runs_the_health_check(host, app):
    task = host.start(stored_by_the_first_release(host, app), "-P")
    eventually(lambda: re.search(r"\bhealthy", host.output("gpuexec", "ps")))
    assert "8000/tcp" in host.output("gpuexec", "ps", "--json")
    task.communicate("\n")


def test_a_tag_that_has_moved_does_not_change_the_image(host, registry, base_layer):
    moving = stored_by_the_first_release(host, registry.push_layers("moving", [base_layer, HELLO], CONFIG))
    registry.push_layers("moving", [base_layer], {"Env": ["FROM=another"]})
    assert quietly(host, moving, f"{HAS_VOLUME}; cat /hello") == [*WHOLE, "hi"]


def test_with_pulling_forbidden_it_runs_warns_and_is_repaired_by_the_command(host, registry, app):
    stored_by_the_first_release(host, app)
    downloads = registry.blob_downloads()
    for _ in range(2):
        assert with_a_warning(host, app, HAS_VOLUME, "--pull=never", saying=[UNKNOWN, "never"]) == CUT
    assert registry.blob_downloads() == downloads
    host.output("gpuexec", "image", "pull", app)
    assert registry.blob_downloads() == downloads + 1
    assert quietly(host, app, HAS_VOLUME, "--pull=never") == WHOLE


def test_with_its_registry_gone_only_what_needs_the_unknown_is_refused(host, app, folder):
    gone = Registry(host, 5001)
    image = stored_by_the_first_release(host, f"{gone.address}/app")
    gone.stop()
    began = time.monotonic()
    assert with_a_warning(host, image, HAS_VOLUME, saying=[UNKNOWN, "cannot reach"]) == CUT
    assert time.monotonic() - began < 10
    for flags in ["-p", "8000"], ["--health-cmd=true", "--health-interval=1s"], ["--no-healthcheck"]:
        assert host.says(image, HAS_VOLUME, *flags) == CUT
    for purpose, result in {
        "publish the image's ports": host.run(image, ":", "-P"),
        "change the image's health check": host.run(image, ":", "--health-interval=1s"),
        "export it": host.gpuexec("image", "export", image, "-o", folder / "app.sqsh"),
    }.items():
        assert result.returncode == 125
        last = result.stderr.splitlines()[-1]
        assert f"cannot {purpose}" in last and f"`gpuexec image pull {image}`" in last

    back = Registry(host, 5001)
    assert quietly(host, image, HAS_VOLUME) == WHOLE
    back.stop()


def test_a_registry_that_hangs_delays_one_launch_briefly(host, app):
    hung = Registry(host, 5001)
    image = stored_by_the_first_release(host, f"{hung.address}/app")
    hung.send_signal(signal.SIGSTOP)
    try:
        began = time.monotonic()
        assert with_a_warning(host, image, HAS_VOLUME, saying=[UNKNOWN]) == CUT
        assert time.monotonic() - began < 15
        assert with_a_warning(host, image, HAS_VOLUME, saying=[UNKNOWN, "a short while ago"]) == CUT
        hung.send_signal(signal.SIGCONT)
        host.output("gpuexec", "image", "pull", image)
        assert quietly(host, image, HAS_VOLUME) == WHOLE
    finally:
        hung.stop()


def test_a_private_image_is_completed_with_a_login_and_keeps_whose_it_is(host, app):
    guarded = Registry(host, 5001, auth=password_auth(host.folder))
    login = json.dumps({"auths": {guarded.address: {"auth": base64.b64encode(b"alice:secret").decode()}}})
    try:
        config = images.put(host.folder, ".docker/config.json", login)
        image = stored_by_the_first_release(host, f"{guarded.address}/app")
        config.unlink()
        assert with_a_warning(host, image, HAS_VOLUME, saying=[UNKNOWN, "wants credentials"]) == CUT
        config.write_text(login)
        assert quietly(host, image, HAS_VOLUME) == WHOLE
        [record] = files(host, "names/*/image.json")
        assert json.loads(record.read_text())["credentials"] == "host"
    finally:
        guarded.stop()
        host.sh("rm -rf .docker")


def test_a_config_that_is_not_the_images_is_not_believed(host, registry, base_layer):
    image = registry.push_layers("spoilt", [base_layer, HELLO], CONFIG | {"User": "root"})
    stored_by_the_first_release(host, image)
    [name] = (entry["id"].removeprefix("sha256:") for entry in host.json("image", "ls")["images"])
    blob = registry.storage / f"docker/registry/v2/blobs/sha256/{name[:2]}/{name}/data"
    blob.write_text(blob.read_text().replace("the image", "a forgery"))
    assert with_a_warning(host, image, HAS_VOLUME, saying=[UNKNOWN, "does not match its digest"]) == CUT


def test_a_folder_that_may_be_implied_is_named_and_a_pull_reads_only_its_layer(host, registry, base_layer):
    image = registry.push_layers("implying", [base_layer, IMPLIES_TMP, HELLO], CONFIG)
    stored_by_the_first_release(host, image)
    script, downloads = f"{HAS_VOLUME}; stat -c %a /tmp", registry.blob_downloads()
    for _ in range(2):
        assert with_a_warning(host, image, script, saying=["mode of /tmp may be wrong"]) == [*WHOLE, "755"]
    assert registry.blob_downloads() == downloads + 1
    host.output("gpuexec", "image", "pull", image)
    assert registry.blob_downloads() == downloads + 3
    assert quietly(host, image, script) == [*WHOLE, "1777"]
    assert not files(host, "layers/*/listing")


def test_a_new_image_on_an_old_layer_gets_its_implied_folders(host, registry, base_layer):
    stored_by_the_first_release(host, registry.push_layers("older", [base_layer, IMPLIES_TMP]))
    newer = registry.push_layers("newer", [base_layer, IMPLIES_TMP, HELLO])
    assert quietly(host, newer, "stat -c %a /tmp") == ["1777"]


@pytest.mark.parametrize("form", ["docker", "gzip", "legacy", "layout"])
def test_a_local_image_is_completed_from_its_file(host, base_layer, folder, form):
    make = {"legacy": images.legacy_archive, "layout": images.oci_layout}.get(form, images.docker_archive)
    path = make(folder / "app.tar", [base_layer, IMPLIES_TMP], CONFIG)
    if form == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    stored_by_the_first_release(host, path)
    assert quietly(host, path, f"{HAS_VOLUME}; stat -c %a /tmp", "--pull=never") == [*WHOLE, "1777"]
    [record] = files(host, "names/*/image.json")
    assert json.loads(record.read_text())["config"]["ExposedPorts"] == CONFIG["ExposedPorts"]


def test_a_record_of_the_second_release_needs_no_registry_and_no_more_modules(host, base_layer, registry):
    registry.push_layers("plain", [base_layer, HELLO])
    gone = Registry(host, 5001)
    host.output("gpuexec", "image", "pull", image := f"{gone.address}/plain")
    gone.stop()
    as_the_second_release_stored_them(host)
    assert quietly(host, image, "cat /hello") == ["hi"]
    imports = host.output("sh", "-c", f"PYTHONPROFILEIMPORTTIME=1 gpuexec run --image {image} -- true 2>&1")
    assert "executor.images.resolve" in imports
    assert not re.search(r"executor\.images\.(migration|importer|registry)", imports)
