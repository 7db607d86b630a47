"""pyAgrum's two exact engines, each in a process of its own, since on some networks they run out of memory."""

import multiprocessing
import resource
from functools import cache

import pyagrum as gum

from bench.networks import in_pyagrum, leaf_cases
from bench.timing import best, timed

MEMORY, PATIENCE = 16 * 2**30, 60


def _measure(engine, name, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    network = in_pyagrum(name)
    nodes, cases = list(network.nodes()), leaf_cases(name, 10).to_dict("records")

    def ask(inference, case):
        inference.updateEvidence(case)
        inference.makeInference()
        return [inference.posterior(node) for node in nodes]

    def first():
        inference = getattr(gum, engine)(network)
        return inference, ask(inference, cases[0])

    def measure():
        seconds, (inference, posteriors) = timed(first)
        answers[:] = [posterior.toarray().copy() for posterior in posteriors]
        later = cases[1:] if seconds < 0.1 else cases[1:2]
        return seconds, sum(timed(ask, inference, case)[0] for case in later) / len(later)

    answers = []
    try:
        pipe.send((*best(measure), answers))
    except Exception as error:
        if not isinstance(error, MemoryError) and "bad_alloc" not in str(error):
            raise
        pipe.send(None)


@cache
def pyagrum_times(name):
    """The faster engine's first question, its next ones, and its marginals for the first; None if both fail."""
    context, found = multiprocessing.get_context("spawn"), []
    for engine in "LazyPropagation", "ShaferShenoyInference":
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_measure, args=(engine, name, sender))
        process.start()
        sender.close()
        try:
            found += filter(None, [receiver.poll(PATIENCE) and receiver.recv()])
        except EOFError:
            pass
        finally:
            process.kill()
    if not found:
        return None
    return min(each[0] for each in found), min(each[1] for each in found), found[0][2]
