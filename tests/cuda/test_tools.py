"""The trackers, and a C program's backward passes, on the device."""

import json
import os
import subprocess

import gpu

ONLY_ON_CUDA = (
    "^(cudnn_(batch_norm|convolution|grid_sampler)|_cudnn_rnn(_backward)?$|_fused_(dropout|rms_norm)"
    "|_thnn_fused_(gru_cell|lstm_cell(_backward_impl)?$)|_?conv_depthwise|_masked_scale"
    "|_scaled_dot_product_(flash|efficient|cudnn)_attention(_backward)?$)"
)

LABEL = "cuda (stand-in)" if gpu.STANDIN else "cuda"


def run(*command):
    preload = {"LD_PRELOAD": gpu.STANDIN} if gpu.STANDIN else {}
    return subprocess.run(command, env=os.environ | preload, capture_output=True, text=True)


def test_cudas_own_ops_have_rules_and_the_report_names_the_device():
    options = ["--device", "cuda", "--only", ONLY_ON_CUDA, "--derivatives", "--format", "json"]
    done = run("batchlift-coverage", "batching", *options, "--no-special-points")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["device"] == LABEL
    rows = [row for row in report["ops"] if not row["name"].endswith(".out")]
    assert len(rows) == 26
    assert [(row["name"], row["reason"]) for row in rows if not row["implemented"]] == []
    assert [
        row["derivative_reason"] for row in rows if {"error", "differs"} & {*row.values()}
    ] == []


def test_the_summary_names_the_device():
    done = run("batchlift-coverage", "--device", "cuda", "--only", "^abs$")
    assert LABEL in done.stdout


def test_a_device_that_is_not_there_is_an_error():
    done = run("batchlift-coverage", "--device", "cuba")
    assert done.returncode == 2
    assert 'cannot use the device "cuba"' in done.stderr


def test_the_hosts_backward_pass_finds_its_rank_group():
    done = run("batchlift-cuda-ranks")
    assert done.returncode == 0, done.stdout + done.stderr
