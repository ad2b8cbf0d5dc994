"""The ledger against a model of it, through any order of seals, steps, checkpoints and crashes."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from runtime.errors import RunFolderError
from runtime.storage.ledger import Entry
from runtime.storage.run_folder import RunFolder
from runtime.trajectory import Group, Prompt, Score, Stop, Trajectory

PROMPT, SIBLINGS, STALENESS, KEEP = Prompt(0, {}, np.int32([4])), 2, 1, 2


class Ledger(RuleBasedStateMachine):
    """Each update gives weights a fresh name, and a rollout holds the name of its sampler."""

    def __init__(self):
        super().__init__()
        self.root = RunFolder(Path(tempfile.mkdtemp()))
        self.names = iter(range(10**6))
        self.history, self.sealed, self.folder = [next(self.names)], {}, None
        self.start()

    def teardown(self):
        shutil.rmtree(self.root.path)

    @property
    def step(self):
        return len(self.history) - 1

    def start(self):
        self.replaced, self.folder = self.folder, self.root.hand_over()
        list(self.folder.checkpoints.set_aside_damaged())
        restored = self.folder.last_checkpoint
        self.folder.rewind(restored)
        self.incarnation = self.folder.ledger.begin_incarnation(restored)
        del self.history[restored + 1 :]
        self.sealed = {e: told for e, told in self.sealed.items() if told[0] in self.history}

    def seal(self, folder, entry):
        told = self.history[-1], next(self.names)
        versions = np.int32([(self.incarnation, self.step)] * 2)
        arrays = np.int32(told)[:, None], np.ones((2, 1), bool), np.zeros(2, np.float32), versions
        group = Group(entry.step, 0, PROMPT, (Trajectory(*arrays, Stop.FINISHED),), (Score(1),))
        kept = folder.ledger.seal(entry, group)
        assert tuple(kept.samples[0].actions[:, 0]) == self.sealed.setdefault(entry, told)

    def entries(self, step):
        return [Entry(step, 0, sibling=sibling) for sibling in range(SIBLINGS)]

    @rule(ahead=st.integers(0, STALENESS), sibling=st.integers(0, SIBLINGS - 1))
    def an_attempt_ends(self, ahead, sibling):
        self.seal(self.folder, self.entries(self.step + ahead)[sibling])

    @rule(saves=st.booleans(), dies_while_saving=st.booleans())
    def a_step_is_trained(self, saves, dies_while_saving):
        for entry in self.entries(self.step):
            self.seal(self.folder, entry)
        self.folder.samples.append(
            {"step": e.step, "sample": e.sibling} for e in self.entries(self.step)
        )
        self.history.append(next(self.names))
        if saves:
            (draft := self.folder.desk.begin_folder()).joinpath("state").write_text("weights")
            if dies_while_saving:
                return self.start()
            self.folder.commit_checkpoint(draft, self.step, KEEP)
            oldest = self.folder.checkpoints.steps[0]
            self.sealed = {e: told for e, told in self.sealed.items() if e.step >= oldest}
        return None

    @rule()
    def a_crash(self):
        self.start()

    @precondition(lambda self: len(self.root.checkpoints.steps) > 1)
    @rule()
    def the_newest_checkpoint_rots(self):
        (self.root.checkpoint(self.root.last_checkpoint) / "state").write_text("weighs")
        self.start()

    @precondition(lambda self: self.replaced)
    @rule()
    def a_replaced_writer_wakes(self):
        with pytest.raises(RunFolderError):
            self.seal(self.replaced, Entry(self.step, 1))

    @invariant()
    def it_holds_all_that_surviving_weights_sampled_and_nothing_else(self):
        held = {
            entry: tuple(group.samples[0].actions[:, 0])
            for step in range(self.step + 8)
            for entry in self.entries(step)
            if (group := self.folder.ledger.find(entry, PROMPT))
        }
        assert held == self.sealed

    @invariant()
    def each_sample_is_logged_once(self):
        logged = [(line["step"], line["sample"]) for line in self.root.samples.lines()]
        assert logged == [(step, i) for step in range(self.step) for i in range(SIBLINGS)]


TestLedger = Ledger.TestCase
TestLedger.settings = settings(max_examples=25, stateful_step_count=20)
