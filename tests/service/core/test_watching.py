import shutil

import numpy as np

from service.config import Settings
from service.storage import open_storage
from tests.service.core.load import load_on, scale_used
from tests.service.models import write_affine
from tests.service.servers import serve, wait_for

X = np.float32([[1, 2, 3]])


def states(server):
    return {line["name"]: line["state"] for line in server.http.get("/models").json()["models"]}


def test_watch_follows_the_repository_and_waits_for_a_copy_to_finish(repository, cache, tmp_path):
    write_affine(repository / "m/1", 1)
    write_affine(repository / "leaving")
    whole = (write_affine(tmp_path / "next", 2) / "model.onnx").read_bytes()
    with serve(repository, "--cache-dir", cache, "--watch") as server, load_on(server, "m", scale_used, 2) as load:
        (repository / "m/2").mkdir()
        # The model alone would load, but its copy has stalled before the end of another file.
        (repository / "m/2/model.onnx").write_bytes(whole)
        with (repository / "m/2/model.toml").open("w"):
            write_affine(repository / "new", 5)
            shutil.rmtree(repository / "leaving")
            wait_for(lambda: states(server) == {"m": "ready", "new": "ready"})
            np.testing.assert_array_equal(server.predict("new", X), X * 5 + 1)
            assert set(load.outcomes) == {1}
        wait_for(lambda: 2 in load.outcomes)

        (repository / "m/2/model.onnx").write_bytes(whole[:-40])
        wait_for(lambda: server.http.get("/models/m").json()["error"])
        load.wait_for_more(5)

    assert set(load.outcomes) == {1, 2}
    assert load.outcomes[-1] == 2


def test_a_loose_model_changes_with_its_own_and_shared_files_only(repository, tmp_path):
    for name in "ab":
        shutil.copy(write_affine(tmp_path) / "model.onnx", repository / f"{name}.onnx")
    storage = open_storage(Settings(repository=str(repository)))

    def changed_by(file):
        before = {name: storage.stamp(name) for name in "ab"}
        (repository / file).write_text("#")
        return [name for name in "ab" if storage.stamp(name) != before[name]]

    assert [changed_by(file) for file in ("a.toml", "labels.txt", "train.log", "b.onnx")] == [
        ["a"],
        ["a", "b"],
        [],
        ["b"],
    ]
    assert storage.unfinished_file("a") is None
    (repository / "weights.part").touch()
    assert storage.unfinished_file("a") == "weights.part"
