"""Compares published architectures' per-example gradients with the loop's, on padded batches."""

import argparse
import collections
import concurrent.futures
import contextlib
import copy
import multiprocessing
import os
import pathlib
import re
import signal
import sys
import warnings

SLICE = (
    "causal/(gpt2|llama|mixtral|mamba)|masked/bert|seq2seq/(bart|t5)|vision/vit|"
    "speech/(wav2vec2|whisper)|torchvision/(resnet18|squeezenet1_1)"
)
MODES = ("eager", "compiled", "clipped", "torch.func")
SECONDS_A_MODEL = 600
LEAST_SHARE_RIGHT = 0.95
TRIES_FOR_A_KINK = 16

parser = argparse.ArgumentParser("scripts/check-models", description=__doc__)
add = parser.add_argument
add("only", nargs="*", type=re.compile, help="regular expressions for whole names: causal/gpt2")
add("--slice", action="store_true", help="the fixed part that CI runs, which must all be right")
add("--device", choices=("cpu", "cuda"), default="cpu", help="cuda may be the stand-in")
add("--jobs", type=int, default=os.cpu_count(), help="processes at a time")
add("--verbose", action="store_true", help="list every model")
OPTIONS = parser.parse_args()
if OPTIONS.device == "cuda":
    sys.path.append(str(pathlib.Path(__file__).parents[1] / "cuda"))
    import gpu  # noqa: F401

import architectures  # noqa: E402
import batchlift  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402


class WrongError(Exception):
    pass


def assert_close(found, expected):
    """Dicts of tensors. Each may be off by 1% of itself and 0.02% of the whole."""
    whole = sum(tensor.double().square().sum() for tensor in expected.values()).sqrt()
    for name, tensor in expected.items():
        gap = (found[name].double() - tensor).norm()
        if found[name].shape != tensor.shape or not gap <= 1e-2 * tensor.norm() + 2e-4 * whole:
            raise WrongError(f"{name} is off by {gap:.2g}, of {tensor.norm():.2g}")


def assert_each_close(found, expected):
    for i, gradients in enumerate(expected):
        assert_close({name: tensor[i] for name, tensor in found.items()}, gradients)


class Restrided(torch.autograd.Function):
    """Gives a tensor and its cotangent the usual strides, in dims of size 1 too."""

    @staticmethod
    def forward(ctx, x):
        return x.clone(memory_format=torch.contiguous_format)

    backward = forward


class Trial:
    """A model, with a few batches and the loop's gradients for them."""

    def __init__(self, case, dtype):
        def convert(x):
            return x.to(OPTIONS.device, dtype if x.is_floating_point() else None)

        self.case = case
        self.model = case.model.to(OPTIONS.device, dtype).eval()
        self.tracked = {name: x for name, x in self.model.named_parameters() if x.requires_grad}
        self.parameters = {name: tensor.detach() for name, tensor in self.tracked.items()}
        batches = [{name: convert(x) for name, x in case.batch().items()} for _ in range(2)]
        self.rounds = [(batch, self._loop(batch)) for batch in batches]
        if not all(x.isfinite().all() for each in self.rounds[0][1] for x in each.values()):
            raise ValueError("its gradients are not finite")
        self.check_loop(self.rounds[:1])
        self.rounds *= 2  # the first two calls may both record

    def check_loop(self, rounds):
        """The loop is no reference where it draws, or where rounding its weights changes it."""
        weights = {name: tensor.clone() for name, tensor in self.parameters.items()}
        try:
            for tensor in self.parameters.values():
                tensor.mul_(1 + torch.finfo(tensor.dtype).eps * torch.randn_like(tensor))
            for batch, expected in rounds:
                for first, again in zip(expected, self._loop(batch), strict=True):
                    assert_close(again, first)
        finally:
            for name, tensor in self.parameters.items():
                tensor.copy_(weights[name])

    def is_at_a_kink(self):
        try:
            for _ in range(TRIES_FOR_A_KINK):
                self.check_loop(self.rounds[:2])
        except WrongError:
            return True
        return False

    def _loop(self, batch):
        def gradients(i):
            loss = self.case.loss(self.model, {name: x[i] for name, x in batch.items()})
            found = torch.autograd.grad(loss, list(self.tracked.values()), materialize_grads=True)
            return dict(zip(self.tracked, found, strict=True))

        # libtorch's gradient of batch norm is wrong on a batch of one in some layouts of its input
        # and its cotangent.
        with contextlib.ExitStack() as hooks:
            for module in self.model.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    hooks.push(module.register_forward_pre_hook(lambda _, x: Restrided.apply(*x)))
                    hooks.push(module.register_forward_hook(lambda _, x, y: Restrided.apply(y)))
            return [gradients(i) for i in range(architectures.BATCH)]

    def loss(self, parameters, example):
        def run(*args, **kwargs):
            return torch.func.functional_call(self.model, parameters, args, kwargs)

        return self.case.loss(run, example)

    def per_example(self, library):
        return library.vmap(library.grad(self.loss), (None, 0))

    # These give whether the mode took its fast way.
    def eager(self):
        batch, expected = self.rounds[0]
        found, rows = batchlift.report(self.per_example(batchlift))(self.parameters, batch)
        assert_each_close(found, expected)
        splits = (row["groups"] for row in rows if row["way"] == "split")
        return all(row["way"] != "loop" for row in rows) and (
            1 + sum(groups - 1 for groups in splits) < architectures.BATCH
        )

    def compiled(self):
        compiled = batchlift.compile(self.per_example(batchlift))
        for batch, expected in self.rounds:
            assert_each_close(compiled(self.parameters, batch), expected)
        return not compiled.plan(self.parameters, batch).startswith("runs eagerly")

    def clipped(self):
        def norms_of(each):
            return torch.stack([torch.cat([x.flatten() for x in g.values()]).norm() for g in each])

        bound = norms_of(self.rounds[0][1]).median().item()
        clipped = batchlift.clipped_grad(self.loss, bound)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for batch, expected in self.rounds:
                total, norms = clipped(self.parameters, batch)
                assert_close({"the norms": norms}, {"the norms": norms_of(expected)})
                pairs = list(zip((bound / norms_of(expected)).clamp(max=1), expected, strict=True))
                assert_close(total, {k: sum(scale * g[k] for scale, g in pairs) for k in total})
        return not any("forms every" in str(warning.message) for warning in seen)

    def run(self, mode):
        if mode != "torch.func":
            return getattr(self, mode)()
        batch, expected = self.rounds[0]
        assert_each_close(self.per_example(torch.func)(self.parameters, batch), expected)
        return True


def trial_of(case):
    try:
        return Trial(case, torch.float32)
    except WrongError:
        return Trial(case, torch.float64)


def takes_fast_way(trial, mode):
    try:
        return trial.run(mode)
    except WrongError:
        if not trial.is_at_a_kink():
            raise
    return Trial(copy.deepcopy(trial.case), torch.float64).run(mode)


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def check(name, pipe):
    """Sends (mode, outcome, message) for each mode, or only one if the loop fails."""
    signal.alarm(SECONDS_A_MODEL)
    torch.set_num_threads(1)
    trial, reasons = None, []
    for make in architectures.candidates(name):
        torch.manual_seed(0)
        try:
            trial = trial or trial_of(make())
        except Exception as error:
            reasons.append(brief(error))
    pipe.send(("loop", "runs", "") if trial else ("loop", "fails", reasons[0]))
    for mode in MODES if trial else ():
        try:
            pipe.send((mode, "fast" if takes_fast_way(trial, mode) else "slow", ""))
        except Exception as error:
            pipe.send((mode, "wrong" if type(error) is WrongError else "error", brief(error)))


def check_apart(name):
    """In a process of its own, where a crash costs one model. Gives {mode: (outcome, message)}."""
    context = multiprocessing.get_context("fork")
    pipe, sender = context.Pipe(duplex=False)
    process = context.Process(target=check, args=(name, sender))
    process.start()
    process.join()
    ended = f"the process ended with {process.exitcode}"
    found = {"loop": ("fails", ended)} | dict.fromkeys(MODES, ("crash", ended))
    while pipe.poll():
        mode, *outcome = pipe.recv()
        found[mode] = tuple(outcome)
    return found


def is_right(found, modes):
    return all(found[mode][0] in ("fast", "slow") for mode in modes)


def print_table(results):
    kinds = collections.defaultdict(list)
    for name, found in results.items():
        kinds[name.partition("/")[0]].append(found)
    print("| Kind | Tried | The loop runs | " + " | ".join(MODES) + " |")
    for kind, tried in [*kinds.items(), ("all", list(results.values()))]:
        run = [found for found in tried if found["loop"][0] == "runs"]
        cells = [str(sum(is_right(found, [mode]) for found in run)) for mode in MODES]
        for i, mode in enumerate(MODES[:-1]):
            cells[i] += f" ({sum(found[mode][0] == 'fast' for found in run)})"
        print(f"| {kind} | {len(tried)} | {len(run)} | " + " | ".join(cells) + " |")
    print("Each cell counts those that are right, and in parentheses those that took the fast way.")


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    patterns = [re.compile(SLICE)] if OPTIONS.slice else OPTIONS.only or [re.compile(".*")]
    names = [name for name in architectures.names() if any(p.fullmatch(name) for p in patterns)]
    results = {}
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(OPTIONS.jobs, context) as pool:
        for name, found in zip(names, pool.map(check_apart, names), strict=True):
            results[name] = found
            runs = found["loop"][0] == "runs"
            for mode in MODES[:-1] if runs else ["loop"]:
                if OPTIONS.verbose or (runs and not is_right(found, [mode])):
                    print(name, mode, *found[mode], flush=True)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    print_table(results)
    run = [found for found in results.values() if found["loop"][0] == "runs"]
    right = sum(is_right(found, MODES[:-1]) for found in run)
    print(f"{right} of {len(run)} are right in all three of Batchlift's modes.")
    if any(found[mode][0] in ("wrong", "crash") for found in run for mode in MODES[:-1]):
        return 1
    return right < (len(names) if OPTIONS.slice else max(1, LEAST_SHARE_RIGHT * len(run)))


if __name__ == "__main__":
    sys.exit(main())
