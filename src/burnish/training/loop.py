"""The training loop. Every rank runs it, with the same batches and the same results."""

from typing import Any

from burnish.core.rollouts import RolloutEngine
from burnish.data.order import Batches
from burnish.learner.token_learner import TokenLearner
from burnish.methods.base import Method
from burnish.training.run import Run


def train(
    run: Run, rows: Batches[Any], method: Method[Any, Any], learner: TokenLearner, rollouts: RolloutEngine
) -> None:
    """Evaluating, logging, diagnosing and saving are callbacks, like the user's own."""
    callbacks, size = run.callbacks, run.plan.rows_per_batch
    while not run.is_over:
        callbacks.before_batch(run)
        for number in range(run.batch_number, run.batch_number + method.batches_ahead + 1):
            method.begin(rows.take(number, size), run.state_before(number))
        run.interrupts.release()  # a signal that came while ranks worked together must not wait for a server
        batch = method.collect(rows.take(run.batch_number, size), run.state)
        for part in method.updates(batch):
            metrics = learner.forward_backward(part.sequences, method.loss, **part.inputs)
            callbacks.before_update(run, batch, metrics)
            run.hold_interrupts()  # a checkpoint must fall between batches
            metrics |= learner.step()
            rollouts.update_weights(learner)
            callbacks.on_step(run, run.count_step(batch, metrics))
        run.release_interrupts()
