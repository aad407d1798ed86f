"""The launch scripts. One test has a real server; in the others, scripts stand in for programs, GPUs and Slurm."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from boundary_jax.retrieval.retriever import EXACT_VARIABLE
from tests.tiny import read_jsonl

LAUNCH = Path(__file__).parents[1] / "launch"
KEY = "a-secret-*-key"

# boundary-jax and SGLang. Each leaves a child that ignores SIGTERM, and ends when the test writes it a status.
STAND_IN = """
import json, os, pathlib, signal, socket, subprocess, sys, time
home, role = pathlib.Path(os.environ["STAND_INS"]), sys.argv[1] if sys.argv[1][0] != "-" else "server"
flags = dict(word.split("=", 1) for word in sys.argv if word.startswith("--") and "=" in word)
child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 100"], stdout=-3, stderr=-3)
if role == "prepare":
    sizes = {"model": "a model", "parameters": 1, "trained": 1} | json.loads(os.environ.get("SIZES", "{}"))
    pathlib.Path(flags["--output"]).write_text(json.dumps(sizes))
weights = pathlib.Path(flags.get("--config.rollout.weights_folder", "none"))
if role == "train" and (weights.exists() or "--process" not in flags):
    (weights / f"left by {os.getpid()}").mkdir()
if role == os.environ.get("SAVING"):
    signal.signal(signal.SIGTERM, lambda *_: (home / "saving").touch())
given = {"argv": sys.argv, "flags": flags, "query": os.environ.get("RETRIEVAL_QUERY")}
with (home / "started").open("a") as file:
    print(json.dumps({"role": role, "pids": [os.getpid(), child.pid]} | given), file=file)
print(role, "has the key", os.environ.get("SGLANG_API_KEY") if role == "server" else "", flush=True)
if role == os.environ.get("BROKEN") or role == "prepare":
    sys.exit(7 * (role == os.environ.get("BROKEN")))
if role == "train":
    while not (home / "status").exists():
        time.sleep(0.02)
    sys.exit(int((home / "status").read_text()))
if role == os.environ.get("STUCK"):
    time.sleep(100)
listener = socket.create_server(("127.0.0.1", int(flags.get("--port") or sys.argv[sys.argv.index("--port") + 1])))
while True:
    with listener.accept()[0] as connection:
        if connection.recv(4096):
            connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
"""
NVIDIA_SMI = """
case $1 in
  *=driver_version) echo "${DRIVER:-580.65.06}" ;;
  *=compute_cap) echo 9.0 ;;
  *=index) seq 0 1 ;;
  *=memory.total) echo 100000 ;;
  *=memory.used) echo 6000 ;;
  *=memory.free) grep -q '"role": "train"' "$STAND_INS/started" && echo 32000 || echo 94000 ;;
esac
"""


def script(path, text, interpreter="/bin/bash"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{interpreter}\n{text}\n")
    path.chmod(0o755)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def free_ports():
    """The first of four in a row."""
    for first in range(31000, 32000, 4):
        try:
            for port in range(first, first + 4):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise OSError("no free ports")


class Node:
    def __init__(self, home):
        self.home, self.port, self.process = home, free_ports(), None
        for name in ("trainer/bin/boundary-jax", "sglang/bin/python"):
            script(home / name, STAND_IN, f"{sys.executable} -S")
        script(home / "trainer/bin/python", f'exec {shlex.quote(sys.executable)} "$@"')
        script(home / "bin/nvidia-smi", NVIDIA_SMI)
        script(home / "cuda/bin/nvcc", 'echo "$0 $*" >>"$STAND_INS/built"; [[ $BROKEN != nvcc ]]')
        script(home / "bin/c++", 'echo "$0 $*" >>"$STAND_INS/built"; [[ $BROKEN != c++ ]]')
        (home / "started").touch()
        (home / "weights").mkdir()
        (home / "weights" / "the user's").touch()
        unset = ("CUDA_VISIBLE_DEVICES", "SGLANG_API_KEY", "CUDA_PATH", "CXX", "PYTHON", "SGLANG_PYTHON")
        self.environment = {name: value for name, value in os.environ.items() if name not in unset} | {
            "PATH": f"{home / 'bin'}:{os.environ['PATH']}",
            "STAND_INS": str(home),
            "CUDA_HOME": str(home / "cuda"),
            "VENV": str(home / "trainer"),
            "SGLANG_VENV": str(home / "sglang"),
        }
        self.flags = ["--config=bapo:small", f"--workdir={home / 'run'}", f"--port={self.port}"]
        self.flags += ["--config.retrieval.index=an index", f"--config.rollout.weights_folder={home / 'weights'}"]

    def start(self, *flags, **environment):
        with (self.home / "output").open("w") as output:
            self.process = subprocess.Popen(
                [LAUNCH / "node.sh", *self.flags, *flags],
                env=self.environment | environment,
                stdout=output,
                stderr=output,
                preexec_fn=lambda: [signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGHUP)],
            )

    def run(self, name, *arguments, **environment):
        environment = self.environment | environment
        return subprocess.run([LAUNCH / name, *arguments], env=environment, capture_output=True, text=True, timeout=60)

    @property
    def output(self):
        return (self.home / "output").read_text()

    def started(self, role=None):
        return [row for row in read_jsonl(self.home / "started") if role in (None, row["role"])]

    def await_start(self, role, count=1):
        eventually(lambda: self.process.poll() is not None or len(self.started(role)) >= count)
        assert self.process.poll() is None, self.output
        return self.started(role)[count - 1]

    def end_trainer(self, status):
        (self.home / "next").write_text(str(status))
        (self.home / "next").rename(self.home / "status")

    def finish(self, seconds=60):
        """The script's status, once it is seen to have left nothing behind."""
        status = self.process.wait(seconds)
        assert not [pid for row in self.started() for pid in row["pids"] if psutil.pid_exists(pid)]
        assert [path.name for path in (self.home / "weights").iterdir()] == ["the user's"]
        return status


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path / "a $(folder)")
    yield node
    if node.process:
        node.process.terminate()
        node.process.wait()


def parsed(done, word):
    """The variables and flags of each command of a dry run that has this word."""
    assert done.returncode == 0, done.stderr
    lines = [shlex.split(line) for line in done.stdout.splitlines()]
    lines = [line for line in lines if any(Path(part).name == word for part in line)]
    return [dict(part.partition("=")[::2] for part in line) for line in lines]


@pytest.mark.parametrize("status", [0, 3])
def test_it_ends_with_the_trainer_and_has_its_status(node, status):
    node.start("--device=gpu")
    node.await_start("train")
    node.end_trainer(status)
    assert node.finish() == status
    assert [row["role"] for row in node.started()] == ["prepare", "serve", "server", "train"]
    assert (node.home / "run/launch/server-0-0.log").read_text() == "server has the key [key]\n"  # One was made.


def test_a_key_in_the_retrieval_url_reaches_the_trainer_outside_its_arguments(node):
    flag = f"--config.retrieval.url=http://127.0.0.1/retrieve?key={KEY}"
    node.start(flag)
    assert node.await_start("train")["query"] == f"key={KEY}"
    node.end_trainer(0)
    assert node.finish() == 0
    shown = node.run("slurm.sh", "--dry-run", "--nodes=1", "--", *node.flags, flag).stdout
    assert "sbatch" in shown
    assert KEY not in node.output + shown + str([row["argv"] for row in node.started()])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_what_it_started_and_nothing_else(node, number):
    with subprocess.Popen(["sleep", "100"]) as neighbour:  # In the script's own process group.
        node.start()
        node.await_start("train")
        node.process.send_signal(number)
        status, survived = node.finish(), neighbour.poll() is None
        neighbour.kill()
    assert status == 128 + number and survived


@pytest.mark.parametrize("impatient", [False, True])
def test_after_a_signal_the_servers_stay_up_while_the_trainer_saves(node, impatient):
    node.start(SAVING="train")
    node.await_start("train")
    node.process.terminate()
    eventually((node.home / "saving").exists)
    time.sleep(0.5)
    socket.create_connection(("127.0.0.1", node.port + 2)).close()
    assert node.process.poll() is None
    if impatient:
        node.process.terminate()
    else:
        node.end_trainer(130)
    assert node.finish() == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("environment", "status", "cause"),
    [
        ({"BROKEN": "prepare"}, 7, ""),
        ({"BROKEN": "serve"}, 1, "the retriever ended with status 7"),
        ({"BROKEN": "server"}, 1, "server-0-0.log ends:\n    server has the key"),
        ({"STUCK": "server"}, 1, "was not ready after 3 s"),
        ({"DRIVER": "535.161.08"}, 1, "needs NVIDIA driver 580 or later, and this node has 535.161.08"),
        ({"SIZES": '{"trained": 1e18}'}, 1, "the model and its checkpoints need"),
        ({"SIZES": '{"parameters": 1e18}'}, 1, "two copies of the weights need"),
    ],
)
def test_a_start_that_fails_says_why_and_trains_nothing(node, environment, status, cause):
    node.start("--wait=3", **environment)
    assert node.finish() == status and cause in node.output and not node.started("train")


def test_an_old_glibc_is_refused(node):
    script(node.home / "bin/getconf", "echo glibc 2.31")
    assert "needs glibc 2.34 or later" in node.run("node.sh", *node.flags).stderr


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"CUDA_HOME": "/no/toolkit"}, "/no/toolkit/bin/nvcc, which is not there"),
        ({"BROKEN": "nvcc"}, "cannot compile C++20"),
        ({"BROKEN": "c++"}, "cannot link against"),
    ],
)
def test_a_node_that_cannot_build_sglangs_kernels_is_refused_before_any_download(node, environment, cause):
    done = node.run("node.sh", *node.flags, **environment)
    assert done.returncode == 1 and cause in done.stderr and "set CUDA_HOME" in done.stderr and not node.started()
    lines = node.run("node.sh", "--check", **environment).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["passed"] * 3 + ["FAILED"] and "nvcc" in lines[-1]
    on_a_login_node = node.run("node.sh", *node.flags, "--setup", **environment)
    assert on_a_login_node.returncode == 0 and cause in on_a_login_node.stderr


@pytest.mark.parametrize(
    ("variables", "chosen"), [(["CUDA_HOME", "CUDA_PATH"], "CUDA_HOME"), (["CUDA_PATH"], "CUDA_PATH"), ([], "PATH")]
)
def test_nvcc_is_found_in_sglangs_order(node, variables, chosen):
    for name in ("CUDA_HOME", "CUDA_PATH", "PATH"):
        shutil.copytree(node.home / "cuda", node.home / name)
    del node.environment["CUDA_HOME"]
    environment = {name: str(node.home / name) for name in variables}
    environment["PATH"] = f"{node.home / 'PATH/bin'}:{node.environment['PATH']}"
    assert node.run("check_nvcc.sh", node.home / "sglang", **environment).returncode == 0
    compiled, linked = (node.home / "built").read_text().splitlines()
    assert compiled.startswith(f"{node.home / chosen}/bin/nvcc -std=c++20") and "-arch=sm_90" in compiled
    assert f"-L{node.home / chosen}/lib64 -lcudart" in linked


def test_a_toolkit_of_wheels_is_linked_by_its_versioned_library(node):
    (node.home / "cuda/lib").mkdir()
    (node.home / "cuda/lib/libcudart.so.13").touch()
    assert node.run("check_nvcc.sh", node.home / "sglang").returncode == 0
    assert f"-L{node.home}/cuda/lib -l:libcudart.so.13" in (node.home / "built").read_text()


@pytest.mark.skipif(not Path("/usr/local/cuda/bin/nvcc").exists(), reason="there is no CUDA toolkit")
def test_a_real_toolkit_builds_the_kernel(node):
    done = node.run("check_nvcc.sh", node.home / "sglang", CUDA_HOME="/usr/local/cuda", PATH=os.environ["PATH"])
    assert done.returncode == 0, done.stderr


def test_a_port_in_use_is_refused(node):
    with socket.create_server(("127.0.0.1", node.port + 2)):
        node.start()
        assert node.finish() == 1 and f"cannot use port {node.port + 2}" in node.output


def test_a_second_launch_leaves_the_first_alone(node):
    node.start()
    weights = Path(node.await_start("train")["flags"]["--config.rollout.weights_folder"])
    assert "another launch is running" in node.run("node.sh", *node.flags).stderr
    assert weights.exists() and node.process.poll() is None


def test_a_server_restarts_in_the_same_memory_and_then_stays_down(node):
    node.start("--restarts=1")
    node.await_start("train")
    os.kill(node.started("server")[0]["pids"][0], signal.SIGKILL)
    os.kill(node.await_start("server", 2)["pids"][0], signal.SIGKILL)
    eventually(lambda: "server 0 stays down" in node.output)
    node.end_trainer(5)  # It is left to save its checkpoint.
    assert node.finish() == 5
    # 0.3 of 100,000 MiB less the index's 6,000, out of the 94,000 and then 32,000 that are free.
    assert [row["flags"]["--mem-fraction-static"] for row in node.started("server")] == ["0.255", "0.75"]


def test_a_later_node_waits_for_the_first_and_never_shows_its_key(node):
    node.start("--hosts=127.0.0.1,localhost", "--node=1", SGLANG_API_KEY=KEY)
    assert node.await_start("server")["flags"]["--host"] == "0.0.0.0"
    time.sleep(0.5)
    assert not node.started("train") and not node.started("serve")
    with socket.create_server(("127.0.0.1", node.port + 1)):
        node.await_start("train")
    log = (node.home / "run/launch/server-1-0.log").read_text()
    assert log == "server has the key [key]\n" and KEY not in node.output + json.dumps(node.started())


@pytest.mark.parametrize("users_folder", [False, True])
def test_a_later_node_cleans_its_own_shared_memory_and_never_a_folder_of_the_users(node, users_folder):
    node.flags = [*node.flags[: None if users_folder else -1], "--hosts=127.0.0.1,localhost", "--node=1"]
    (trainer,) = parsed(node.run("node.sh", *node.flags, "--dry-run"), "train")
    weights = Path(trainer["--config.rollout.weights_folder"])
    assert weights.parent == (node.home / "weights" if users_folder else Path("/dev/shm"))
    (weights / "earlier").mkdir(parents=True)
    try:
        node.start(SGLANG_API_KEY=KEY)
        node.await_start("server")
        with socket.create_server(("127.0.0.1", node.port + 1)):
            node.await_start("train")
        assert weights.is_dir() and (weights / "earlier").exists() == users_folder
        node.end_trainer(0)
        assert (node.process.wait(60), weights.exists()) == (0, users_folder)
    finally:
        shutil.rmtree(weights, ignore_errors=True)


def test_a_later_node_checks_its_own_room_for_the_weights(node):
    node.start("--hosts=127.0.0.1,localhost", "--node=1", SGLANG_API_KEY=KEY, SIZES='{"parameters": 1e18}')
    assert node.finish() == 1 and "two copies of the weights need" in node.output


def test_the_shared_layout_with_wiki18(node):
    flags = ["--config=bapo:qwen2.5-7b", f"--workdir={node.home / 'run'}", "--dry-run"]
    done = node.run("node.sh", *flags, CUDA_VISIBLE_DEVICES="0,1,2,3,4,5,6,7")
    (retriever,), servers, (trainer,) = (parsed(done, word) for word in ("serve", "sglang_server.sh", "train"))
    assert retriever["--index"].endswith("e5_Flat.index") and retriever["--corpus"].endswith("wiki-18.jsonl.gz")
    assert (retriever["JAX_PLATFORMS"], retriever["CUDA_VISIBLE_DEVICES"]) == ("cpu", "0,1,2,3,4,5,6,7")
    assert [server["CUDA_VISIBLE_DEVICES"] for server in servers] == ["0,1", "2,3", "4,5", "6,7"]
    assert {(server["--tp-size"], server["--mem-fraction-static"]) for server in servers} == {("2", "0.3")}
    assert {server["--chunked-prefill-size"] for server in servers} == {"4096"}
    assert (trainer["CUDA_VISIBLE_DEVICES"], trainer["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == ("0,1,2,3,4,5,6,7", "0.6")
    assert trainer["--config.rollout.weights_folder"].startswith("/dev/shm/")
    assert "0.0.0.0" not in done.stdout and not node.started() and not (node.home / "run").exists()


@pytest.mark.parametrize("flag", ["--device=gpu", "--config.rollout.engine=jax", "--device=tpu"])
def test_prepare_makes_an_ivf_copy_only_of_an_index_that_stays_on_the_cpu(node, flag):
    done = node.run("node.sh", "--config=bapo:qwen2.5-7b", "--workdir=run", flag, "--dry-run")
    (prepare,), (retriever,) = parsed(done, "prepare"), parsed(done, "serve")
    assert (EXACT_VARIABLE in prepare, "--gpu" in retriever) == (flag == "--device=gpu",) * 2


def test_the_split_layout_with_an_index_of_the_users(node):
    flags = ["--layout=split", "--server_tp=1", "--server_share=0.7", "--dry-run"]
    done = node.run("node.sh", *node.flags, *flags, CUDA_VISIBLE_DEVICES="4,5,6,7")
    (retriever,), servers, (trainer,) = (parsed(done, word) for word in ("serve", "sglang_server.sh", "train"))
    assert [each["CUDA_VISIBLE_DEVICES"] for each in (trainer, retriever, *servers)] == ["4,5", "6,7", "6", "7"]
    assert (servers[0]["--mem-fraction-static"], servers[0]["--context-length"]) == ("0.7", str(192 + 448 + 8))
    assert retriever["--index"].endswith("an index") and "retrieval.index=an index" not in done.stdout.splitlines()[-1]


def test_a_world_has_its_own_corpus(node):
    done = node.run("node.sh", "--config=bapo:world", "--workdir=run", "--device=cpu", "--dry-run")
    assert not parsed(done, "serve") and "retrieval" not in done.stdout
    assert parsed(done, "sglang_server.sh")[0]["--dtype"] == "float32"


def test_a_tpu_host_has_no_servers(node):
    done = node.run("tpu.sh", *node.flags, "--dry-run", SGLANG_VENV=str(node.home / "none"))
    (retriever,), (trainer,) = parsed(done, "serve"), parsed(done, "train")
    assert (trainer["JAX_PLATFORMS"], trainer["--config.rollout.engine"]) == ("tpu,cpu", "jax")
    assert retriever["JAX_PLATFORMS"] == "cpu" and "--nogpu" in retriever and "sglang" not in done.stdout


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--server_tp=3", "--server_tp=3 does not divide the 2 GPU(s)"),
        ("--trainer_share=0.8", "must add up to under 1"),
        ("--device=gpus", "--device must be gpu, cpu or tpu"),
        ("--layuot=split", "Unknown command line flag 'layuot'"),
        ("--config.step=1", "the nearest is steps"),
        ("--config.rollout.urls=http://127.0.0.1:1", "starts its own servers"),
        ("--hosts=127.0.0.1,localhost", "set SGLANG_API_KEY"),
    ],
)
def test_a_wrong_flag_is_explained(node, flag, cause):
    done = node.run("node.sh", *node.flags, flag)
    assert done.returncode and cause in done.stderr and not node.started()


def test_the_gpu_environment_ends_with_one_faiss_and_an_unfinished_one_is_made_again(node):
    maker = """
    [ "$2" = venv ] && mkdir -p "$3/bin" && exec cp "$0" "$3/bin/python"
    echo "${*:4}" >>"$STAND_INS/pip"; [[ ! $OFFLINE || $4 != uninstall ]]"""
    script(node.home / "bin/maker", maker)
    environment = {"VENV": str(node.home / "new"), "PYTHON": "maker"}
    assert "could not make" in node.run("node.sh", *node.flags, "--nopreflight", **environment, OFFLINE="1").stderr
    for _ in range(2):
        node.run("node.sh", *node.flags, "--nopreflight", **environment)
    steps = [f"install --editable {LAUNCH.parent}[cuda]", "uninstall --yes faiss-cpu faiss-gpu"]
    calls = (node.home / "pip").read_text().splitlines()
    assert calls[:-1] == steps * 2 and calls[-1].startswith("install") and "faiss-gpu" in calls[-1]


@pytest.mark.parametrize(
    ("installer", "variable", "versions"),
    [("install_trainer.sh", "PYTHON", ["3.14"]), ("install_sglang.sh", "SGLANG_PYTHON", ["3.13", "3.12"])],
)
def test_each_environment_is_made_by_a_python_that_has_its_wheels(node, installer, variable, versions):
    def install(**environment):
        return node.run(installer, node.home / "new", "gpu", **environment)

    for version in ("3.12", "3.13", "3.14", "3.15"):
        script(node.home / f"bin/python{version}", f'[ "$1" = -c ] && exec echo "$0"; echo {version}; exit 1')
    assert install(**{variable: "python3.15"}).stdout == "3.15\n"
    for version in versions:
        assert install().stdout == f"{version}\n"
        script(node.home / f"bin/python{version}", "exit 127")
    assert f"found no python{versions[0]}" in install().stderr


def test_slurm_dry_run(node):
    flags = ["--config=bapo:small", "--config.retrieval.index=index", f"--workdir={node.home / 'run'}"]
    done = node.run("slurm.sh", "--dry-run", "--nodes=3", "--time=9", "--", *flags, SGLANG_API_KEY=KEY)
    (job,), trainers = parsed(done, "sbatch"), parsed(done, "train")
    assert (job["--nodes"], job["--time"], job["--workdir"]) == ("3", "9", str(node.home / "run"))
    assert [trainer.pop("--process") for trainer in trainers] == ["0", "1", "2"]
    assert trainers[0] == trainers[1] == trainers[2] and trainers[0]["--coordinator"] == "node0:30001"
    assert trainers[0]["--config.rollout.weights_folder"].startswith("/dev/shm/boundary-jax-")
    assert [server.get("--host") for server in parsed(done, "sglang_server.sh")] == [None, "0.0.0.0", "0.0.0.0"]
    assert len(parsed(done, "serve")) == 1 and KEY not in done.stdout + done.stderr


def test_slurm_prepares_before_it_submits(node):
    script(node.home / "bin/sbatch", 'wc -l <"$STAND_INS/started"')
    assert node.run("slurm.sh", "--", *node.flags).stdout.splitlines()[-1] == "2"
    assert node.run("slurm.sh", "--", *node.flags, BROKEN="prepare").stdout == "prepare has the key \n"


@pytest.mark.parametrize(("restarts", "requeued"), [("0", True), ("20", False)])
def test_the_slurm_job_saves_and_then_requeues_itself_near_its_time_limit(node, restarts, requeued):
    script(node.home / "bin/scontrol", '[ "$1" = show ] && printf "a\\nb\\n" || echo "$@"')
    script(node.home / "bin/srun", 'while [[ $1 = --* ]]; do shift; done; SLURM_PROCID=0 exec "$@"')
    task = 'printf "%s\\n" "$@" "${#SGLANG_API_KEY} $HF_HUB_OFFLINE"; '
    task += 'trap "sleep 0.5; echo saved; exit 9" TERM; kill -USR1 $PPID; for _ in {1..100}; do sleep 0.1; done'
    script(node.home / "node.sh", task)
    slurm = {"SLURM_JOB_ID": "42", "SLURM_JOB_NODELIST": "[a-b]", "SLURM_RESTART_COUNT": restarts}
    done = node.run("slurm_job.sh", node.home, "--workdir=a $b", **slurm)
    expected = ["--workdir=a $b", "--hosts=a,b", "--node=0", "48 1", "saved", *["requeue 42"] * requeued]
    assert (done.returncode, done.stdout.splitlines()) == (9, expected)


def test_the_check_names_what_failed_with_a_remedy_and_leaves_the_users_run_alone(node):
    python = f'[[ $1 = */check.py ]] && exec {shlex.quote(sys.executable)} "$@"; [[ $1 != */parity.py ]]'
    script(node.home / "trainer/bin/python", python)
    node.start("--check", BROKEN="server", TMPDIR=str(node.home))
    assert node.finish(300) == 1
    verdicts = re.findall("^(passed|FAILED|skipped)", node.output, re.MULTILINE)
    assert verdicts == [*["passed"] * 5, "FAILED", "skipped", "skipped", "passed", "FAILED", "passed"], node.output
    assert "server 0 ended with status 7" in node.output and node.output.count("Remedy: ") == 2
    assert list(node.home.glob("boundary-jax-check-*/run/launch/server-0-0.log")) and not (node.home / "run").exists()


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("BOUNDARY_JAX_TEST_SGLANG"), reason="BOUNDARY_JAX_TEST_SGLANG is not set")
def test_a_real_check_on_a_cpu_passes_and_stays_on_loopback_and_keeps_its_key(node, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("tmp")
    environment = {"VENV": sys.prefix, "SGLANG_VENV": os.environ["BOUNDARY_JAX_TEST_SGLANG"], "TMPDIR": str(scratch)}
    node.start("--check", "--device=cpu", SGLANG_API_KEY=KEY, PATH=os.environ["PATH"], **environment)
    eventually(lambda: node.process.poll() is not None or re.search("(passed|FAILED) +train two", node.output), 900)
    assert "passed   train two" in node.output, node.output
    children = psutil.Process(node.process.pid).children(recursive=True)
    listening = [each.laddr for child in children for each in child.net_connections() if each.status == "LISTEN"]
    assert {address.ip for address in listening} == {"127.0.0.1"}
    assert {node.port, node.port + 2} <= {address.port for address in listening}
    assert not any(KEY in " ".join(child.cmdline()) for child in children)
    (folder,) = scratch.glob("boundary-jax-check-*")
    written = "".join(path.read_text() for path in [folder / "run/config.json", *folder.rglob("*.log")])

    assert node.finish(900) == 0, node.output
    assert not any(child.is_running() for child in children) and not folder.exists()
    assert len(re.findall("^passed", node.output, re.MULTILINE)) == 9 and "update tokens/s" in node.output
    assert "api_key" in written and KEY not in written + node.output
