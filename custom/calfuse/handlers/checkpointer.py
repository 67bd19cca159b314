"""Saving the state to resume from, and restoring it."""

from collections.abc import Mapping
from typing import Any

from ignite.engine import Events
from monai.engines import SupervisedEvaluator

from calfuse import processes
from calfuse.errors import CalfuseError, first_line
from calfuse.handlers.best import BestModel
from calfuse.handlers.recorder import Recorder
from calfuse.inference.description import FORMAT_VERSION
from calfuse.results.folder import LAST
from calfuse.runs.checkpoint import write_tensors
from calfuse.runs.plan import Plan


class Checkpointer:
    """`state` names the objects whose `state_dict` a resumed run needs.

    It attaches the `BestModel` before itself: a crash between the two saves then repeats an epoch, where the other
    order would lose it. Only a validated epoch is saved, which the trainer's `state.validated` says.
    """

    def __init__(self, plan: Plan, state: Mapping[str, Any], evaluator: SupervisedEvaluator, recorder: Recorder):
        self.plan, self.state, self.best = plan, state, BestModel(plan, evaluator, recorder)

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._note_validation)
        self.best.attach(engine)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)
        if stored := self.plan.resumed:
            try:
                for name, part in self.state.items():
                    part.load_state_dict(stored["state"].pop(name))
            except (KeyError, ValueError, RuntimeError) as error:
                raise CalfuseError(f"{self.plan.folder / LAST} is not this run's: {first_line(error)}") from error
            engine.state.epoch = stored["epoch"]
            engine.state.iteration = stored["epoch"] * engine.state.epoch_length

    def _note_validation(self, engine: Any) -> None:
        state, evaluator = engine.state, self.best.evaluator
        if evaluator.state.epoch != state.epoch == state.max_epochs:
            evaluator.run(state.epoch)
        state.validated = evaluator.state.epoch == state.epoch

    def _save(self, engine: Any) -> None:
        if processes.is_main() and engine.state.validated:
            progress = {"format_version": FORMAT_VERSION, "epoch": engine.state.epoch, "processes": processes.count()}
            state = {name: part.state_dict() for name, part in self.state.items()}
            write_tensors({**progress, **self.best.record, "state": state}, self.plan.folder / LAST)
