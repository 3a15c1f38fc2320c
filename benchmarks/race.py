"""Time to a relative objective gap of 1e-6: torchlogreg at its defaults against tuned peers."""

import math
import sys
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from benchmarks import machine
from benchmarks.cache import Case
from benchmarks.libraries import PEERS, TORCHLOGREG, Library
from benchmarks.objective import GAP, compute_gap
from benchmarks.tolerance_search import (
    SearchResult,
    compute_timeout,
    get_initial_level,
    get_tolerance,
    search_tolerance,
)
from benchmarks.trials import Trial, TrialConfig, TrialRunner
from benchmarks.workloads import Problem

# The expected fastest peer runs first, to shorten the others' timeout, and once more at a
# tight tolerance, so that the best objective known does not rest on our own solver alone.
EXPECTED_FASTEST_PEERS = {
    "tall": ("newton-cholesky", 1e-8),
    "elastic_net": ("glum", 1e-7),
    "probe": ("newton-cg", 1e-7),
    "text_l2": ("LIBLINEAR", 1e-7),
    "text_l1": ("LIBLINEAR", 1e-6),
    "wide": ("skglm", 1e-8),
    "one_hot": ("glum", 1e-7),
    "images": ("newton-cg", 1e-8),
    "digits": ("newton-cg", 1e-9),
}
INITIAL_TIMEOUT = 12.0  # seconds at size 1, until some peer has finished
LONG_FIT_SECONDS = (
    3.0  # seconds; neither noise nor the start of a thread pool decides a fit this long
)


@dataclass(frozen=True)
class PeerResult:
    """`outcome` is one of `SearchResult`'s, or the reason why the peer cannot run."""

    outcome: str
    seconds: float | None = None
    objective: float | None = None
    extra_bytes: int | None = None
    level: int | None = None
    threads: int | None = None
    float64: bool = False


@dataclass
class RaceResult:
    case: Case
    shape: str
    input_bytes: int
    ours: Trial
    pass_bound: tuple[float, str]
    best_objective: float = math.inf
    peers: dict[str, PeerResult] = field(default_factory=dict)

    def is_within_gap(self, objective: float | None) -> bool:
        return objective is not None and compute_gap(objective, self.best_objective) <= GAP

    @property
    def fastest_peer(self) -> str | None:
        """The name of the fastest peer that reached `GAP`."""
        finished_names = [
            name
            for name, peer_result in self.peers.items()
            if self.is_within_gap(peer_result.objective)
        ]
        return min(finished_names, key=lambda name: self.peers[name].seconds, default=None)

    @property
    def fastest_peer_seconds(self) -> float:
        return self.peers[self.fastest_peer].seconds if self.fastest_peer else math.inf

    @property
    def speedup(self) -> float | None:
        """The fastest peer's time over ours; a lower bound if every peer timed out."""
        stopped = [e.seconds for e in self.peers.values() if e.outcome == "slow"]
        peer_seconds = (
            self.fastest_peer_seconds if self.fastest_peer else min(stopped, default=None)
        )
        return (
            peer_seconds / self.ours.seconds
            if peer_seconds and self.is_within_gap(self.ours.objective)
            else None
        )


def time_torchlogreg(runner: TrialRunner, case: Case) -> RaceResult:
    """Time torchlogreg alone; take the best objective and the peers' times from the cache."""
    problem, cached = case.load_problem(), case.load_results()
    ours = runner.measure(case, TORCHLOGREG, TrialConfig(), _get_initial_timeout(case), fit_count=3)
    runner.release(TORCHLOGREG)
    if ours.error:
        _print_progress(f"{case.name}: torchlogreg failed: {ours.error}")
    return RaceResult(
        case,
        _describe_problem(problem),
        problem.nbytes,
        ours,
        machine.estimate_pass_seconds(problem),
        min(cached.get("best_objective", math.inf), ours.objective or math.inf),
        {name: PeerResult(**peer_result) for name, peer_result in cached.get("peers", {}).items()},
    )


def run_race(runner: TrialRunner, case: Case) -> RaceResult:
    result, problem = time_torchlogreg(runner, case), case.load_problem()
    _print_progress(f"{case.name}: {result.shape}; torchlogreg {result.ours.seconds:.3g} s")
    previous, (expected_fastest, tight_tolerance) = result.peers, EXPECTED_FASTEST_PEERS[case.name]
    first_peer = result.fastest_peer or expected_fastest
    result.peers = {}
    if not previous:
        _PeerTuner(runner, result, TORCHLOGREG).run_trial(TrialConfig(1e-12))
        runner.release(TORCHLOGREG)
        peer = PEERS[expected_fastest]
        _PeerTuner(runner, result, peer).run_trial(
            TrialConfig(tight_tolerance, peer.threads[0], float64=True)
        )
    for name in sorted(PEERS, key=lambda name: name != first_peer):
        peer = PEERS[name]
        if reason := peer.find_unsupported_reason(problem):
            result.peers[name] = PeerResult(reason)
            continue
        tuner = _PeerTuner(runner, result, peer)
        peer_result = result.peers[name] = tuner.measure_peer(problem, previous.get(name))
        runner.release(peer)
        _print_progress(f"  {name}: {peer_result.outcome}, {peer_result.seconds:.3g} s")
    peers = {name: asdict(peer_result) for name, peer_result in result.peers.items()}
    case.save_results({"best_objective": result.best_objective, "peers": peers})
    return result


@dataclass
class _PeerTuner:
    """Finds one peer's fastest settings that reach `GAP` on one workload."""

    runner: TrialRunner
    result: RaceResult
    peer: Library
    finished: dict[TrialConfig, Trial] = field(default_factory=dict)

    @property
    def timeout(self) -> float:
        return min(
            compute_timeout(self.result.fastest_peer_seconds) + 0.01,
            _get_initial_timeout(self.result.case),
        )

    def run_trial(self, config: TrialConfig, timeout: float | None = None) -> Trial:
        if config in self.finished:
            return self.finished[config]
        trial = self.runner.run_trial(self.result.case, self.peer, config, timeout or self.timeout)
        if trial.error:
            _print_progress(f"  {self.peer.name}: {trial.error}")
        if trial.objective is not None:
            self.finished[config] = trial
            self.result.best_objective = min(self.result.best_objective, trial.objective)
        return trial

    def measure_peer(self, problem: Problem, previous: PeerResult | None) -> PeerResult:
        if previous and previous.outcome in ("reached", "slow"):
            config = TrialConfig(None, previous.threads, previous.float64)
            # The level at which a peer timed out is valid only for a similar timeout.
            is_cached_level = (
                previous.outcome == "reached" or 0.7 < self.timeout / previous.seconds < 1.4
            )
            search_result = self._search_tolerance(config, previous.level, is_cached_level)
        else:
            config, search_result = self._tune_config(problem)
        trial = search_result.trial
        if search_result.outcome == "reached":
            tuned = replace(config, tol=get_tolerance(search_result.level))
            fit_count = 1 if trial.seconds > LONG_FIT_SECONDS else 3
            repeated = self.runner.measure(
                self.result.case, self.peer, tuned, 3 * self.timeout, fit_count
            )
            if self.result.is_within_gap(repeated.objective):
                trial = replace(repeated, seconds=min(repeated.seconds, trial.seconds))
        return PeerResult(
            search_result.outcome,
            trial.seconds,
            trial.objective,
            trial.extra_bytes,
            search_result.level,
            config.threads,
            config.float64,
        )

    def _tune_config(self, problem: Problem) -> tuple[TrialConfig, SearchResult]:
        start = get_initial_level(abs(problem.X[:1000]).mean(0).max())
        is_float32 = problem.X.dtype == np.float32
        config, search_result = self._tune_threads(
            start, float64=is_float32 and not self.peer.supports_float32
        )
        # Rounding may have stalled it, but float64 cannot help a peer that is already slower.
        may_be_fastest = (
            search_result.outcome == "stalled"
            and search_result.trial.seconds < self.result.fastest_peer_seconds
        )
        if (
            is_float32
            and not config.float64
            and (may_be_fastest or search_result.outcome == "failed")
        ):
            return self._tune_threads(start, float64=True)
        return config, search_result

    def _tune_threads(self, start: int, float64: bool) -> tuple[TrialConfig, SearchResult]:
        config = TrialConfig(None, self.peer.threads[0], float64)
        search_result = self._search_tolerance(config, start)
        for threads in self.peer.threads[1:]:
            seconds = search_result.trial.seconds
            if search_result.outcome == "failed" or (
                search_result.outcome != "reached" and seconds > LONG_FIT_SECONDS
            ):
                break
            candidate = replace(config, threads=threads)
            trial = self.run_trial(
                replace(candidate, tol=get_tolerance(search_result.level)), seconds
            )
            if trial.objective is None or trial.seconds >= seconds:
                continue
            if search_result.outcome == "stalled":
                config, search_result = candidate, replace(search_result, trial=trial)
                continue
            # Rounding differs with the threads, so the same tolerance may now fall short.
            repeated = self._search_tolerance(
                candidate, search_result.level, is_cached_level=search_result.outcome == "reached"
            )
            if search_result.outcome == "slow" or (
                repeated.outcome == "reached" and repeated.trial.seconds < seconds
            ):
                config, search_result = candidate, repeated
        return config, search_result

    def _search_tolerance(
        self, config: TrialConfig, start: int, is_cached_level: bool = False
    ) -> SearchResult:
        return search_tolerance(
            lambda tol: self.run_trial(replace(config, tol=tol)),
            lambda: self.result.best_objective,
            self.result.fastest_peer_seconds,
            start,
            is_cached_level,
        )


def _get_initial_timeout(case: Case) -> float:
    return INITIAL_TIMEOUT * max(1.0, case.size)


def _describe_problem(problem: Problem) -> str:
    rows, width = problem.X.shape
    kind = "CSR" if problem.sparse else problem.X.dtype
    penalty = {0: "L2", 1: "L1"}.get(problem.l1_ratio, "elastic net")
    classes = f", {problem.classes} classes" if problem.classes > 2 else ""
    return f"{rows:,} × {width:,} {kind}{classes}, {penalty}, C = {problem.C:.2g}"


def _print_progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
