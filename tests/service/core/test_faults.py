"""A real server process loses nothing under signals, reloads, crashes and bad requests."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.service.core.load import load_on, over_grpc, over_http, same, scale_used
from tests.service.models import TABLE, write_affine, write_counter, write_lookup, write_slow
from tests.service.servers import serve, wait_for

X = np.float32([[1, 2, 3]])


def raw_request(server, head, body=b""):
    connection = socket.create_connection(("127.0.0.1", server.http_port))
    connection.sendall(f"{head}\r\nHost: 127.0.0.1\r\n\r\n".encode() + body)
    return connection


def the_worker_is_busy(server, threads):
    """Send `slow` a long request, and give its future once it is running."""
    before = psutil.Process(server.process.pid).cpu_times().user
    answer = threads.submit(server.predict, "slow", X.repeat(60, 0))
    wait_for(lambda: psutil.Process(server.process.pid).cpu_times().user > before + 0.15 or answer.done())
    return answer


def test_sigterm_answers_all_that_was_accepted(repository, cache):
    write_slow(repository / "slow")
    with serve(repository, "--cache-dir", cache, "--workers", 1) as server, ThreadPoolExecutor(9) as threads:
        callers = [connect(server, "slow")[1] for connect in (over_http, over_grpc) * 4]
        long = the_worker_is_busy(server, threads)
        answers = [threads.submit(call, X * index) for index, call in enumerate(callers)]
        wait_for(lambda: server.metric("emeritus_queue_depth") == 8)

        server.process.terminate()

        server.wait_for_log("stopping")
        assert server.http.get("/health/ready").status_code == 503
        assert server.post("slow", X).status_code == 503
        np.testing.assert_array_equal(long.result(), X.repeat(60, 0))
        np.testing.assert_array_equal([answer.result() for answer in answers], [X * index for index in range(8)])
        assert server.process.wait() == 0


def test_sigterm_under_load_answers_every_request_that_ran(repository, cache):
    write_slow(repository / "slow", rounds=3)
    with serve(repository, "--cache-dir", cache, "--log-level", "debug", "--log-format", "json") as server:
        with load_on(server, "slow", same, callers=8) as load:
            server.process.terminate()
            assert server.process.wait() == 0

        lines = [json.loads(line) for line in server.log().splitlines()]
    counts = load.counts()
    assert counts.pop("right") == sum(line["message"] == "request answered" for line in lines)
    assert all(line["status"] in ("503", "UNAVAILABLE") for line in lines if line["message"] == "request failed")
    # The rest came too late, and were turned away before anything ran.
    assert set(counts) <= {"503", "UNAVAILABLE", "ConnectError", "RemoteProtocolError", "ReadError"}


def test_25_reloads_under_load_lose_nothing(repository, cache):
    write_affine(repository / "m", 0)
    with serve(repository, "--cache-dir", cache) as server, load_on(server, "m", scale_used) as load:
        for scale in range(1, 26):
            write_affine(repository / "m", scale)
            assert server.http.post("/models/m/load").status_code == 200
            np.testing.assert_array_equal(server.predict("m", X), X * scale + 1)
            load.wait_for_more(5)

    assert set(load.outcomes) == set(range(26))


def test_a_killed_worker_loses_no_request_and_no_state(repository, cache):
    write_slow(repository / "slow", rounds=10)
    write_counter(repository / "counter")
    with serve(repository, "--cache-dir", cache, "--isolation", "process", "--workers", 2) as server:
        server.predict("counter", [1], sequence_id=1, sequence_start="true")
        with load_on(server, "slow", same, callers=6) as load:
            for worker in psutil.Process(server.process.pid).children():
                worker.kill()
                load.wait_for_more()

        assert set(load.outcomes) == {"right"}
        assert server.metric("emeritus_retries_total") > 0
        np.testing.assert_array_equal(server.predict("counter", [2], sequence_id=1), TABLE[[1]] / 2 + TABLE[[2]])


def files_under(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_sigkill_during_an_upload_leaves_no_half_model(repository, cache):
    write_affine(repository / "m")
    head = "PUT /models/m HTTP/1.1\r\nContent-Type: multipart/form-data; boundary=cut\r\nContent-Length: 90000000"
    start = b'--cut\r\nContent-Disposition: form-data; name="files"; filename="model.onnx"\r\n\r\n' + bytes(4 << 20)
    with serve(repository, "--cache-dir", cache) as server, raw_request(server, head, start):
        wait_for(lambda: len(files_under(repository)) > 1, "the upload to reach the disk")
        server.process.kill()
        server.process.wait()

    with serve(repository, "--cache-dir", cache) as server:
        assert [(line["name"], line["versions"]) for line in server.http.get("/models").json()["models"]] == [
            ("m", [1])
        ]
        assert [path.name for path in repository.rglob("*")] == ["m", "model.onnx"]


def test_sigkill_during_a_conversion_leaves_no_half_entry(repository, tmp_path):
    write_affine(repository / "m", ballast_mb=48)
    cache = tmp_path / "cache"
    with serve(repository, "--cache-dir", cache, wait=False) as server:
        wait_for(lambda: list(cache.glob("*/weights")), "the conversion to reach the disk")
        children = psutil.Process(server.process.pid).children()
        server.process.send_signal(signal.SIGKILL)
        wait_for(lambda: all(not child.is_running() or child.status() == "zombie" for child in children))
        assert children

    with serve(repository, "--cache-dir", cache) as server:
        np.testing.assert_array_equal(server.predict("m", X), X * 2 + 1)
        assert "damaged" not in server.log()
        assert not [path for path in cache.iterdir() if path.is_dir()]


@pytest.fixture(scope="module")
def one_worker(tmp_path_factory, cache):
    repository = tmp_path_factory.mktemp("models")
    write_slow(repository / "slow")
    write_lookup(repository / "lookup")
    with serve(repository, "--cache-dir", cache, "--workers", 1, "--max-queue", 8) as server:
        yield server


def test_a_bad_request_among_good_ones_fails_alone(one_worker):
    indices = [1, 2, 10, 3, 4, 2**40, 5]
    with ThreadPoolExecutor(8) as threads:
        the_worker_is_busy(one_worker, threads)
        replies = list(threads.map(lambda index: one_worker.post("lookup", [index]), indices))

    assert [reply.status_code for reply in replies] == [200, 200, 400, 200, 200, 400, 200]
    answers = [reply.json()["outputs"]["y"][0] for reply in replies if reply.status_code == 200]
    np.testing.assert_array_equal(answers, TABLE[1:6])


def test_abandoned_and_expired_requests_are_not_run(one_worker):
    server, body = one_worker, json.dumps({"inputs": X.tolist()}).encode()
    forwards = server.metric("emeritus_forwards_total", model="slow")
    tensor = triton.InferInput("x", X.shape, "FP32").set_data_from_numpy(X)
    with ThreadPoolExecutor(1) as threads, triton.InferenceServerClient(server.grpc_address) as client:
        the_worker_is_busy(server, threads)
        assert server.post("slow", X, headers={"X-Timeout-Ms": "20"}).status_code == 504
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            client.infer("slow", [tensor], client_timeout=0.05)
        waiting = server.metric("emeritus_queue_depth")
        call = client.async_infer("slow", [tensor], lambda result, error: None)
        with raw_request(server, f"POST /models/slow/predict HTTP/1.1\r\nContent-Length: {len(body)}", body):
            wait_for(lambda: server.metric("emeritus_queue_depth") >= waiting + 2)
            call.cancel()

    np.testing.assert_array_equal(server.predict("slow", X), X)
    assert server.metric("emeritus_forwards_total", model="slow") == forwards + 2
    assert server.metric("emeritus_queue_depth") == 0


def test_a_full_queue_answers_429_and_holds_up_nothing_else(one_worker):
    server = one_worker
    with ThreadPoolExecutor(9) as threads:
        the_worker_is_busy(server, threads)
        waiting = [threads.submit(server.predict, "slow", X) for _ in range(8)]
        wait_for(lambda: server.metric("emeritus_queue_depth") == 8)

        refusal = server.post("slow", X)

        assert (refusal.status_code, "retry-after" in refusal.headers) == (429, True)
        assert server.http.get("/health/ready").status_code == 200
        np.testing.assert_array_equal([answer.result() for answer in waiting], [X] * 8)
