"""An engine with no models: the test gives each cycle's states, and the target's tokens."""

import torch

from rdk.serving.install import installed
from rdk.store.manifest import Models, Serving


class MockEngine:
    """A chain of one step, for 16 requests that never end."""

    models, serving, draft_revision = Models("target", "draft", "EAGLE"), Serving(), None
    samples_drafts = has_metrics = False
    ranks, slots = (0,), 16

    def __init__(self, options, output, **changes):
        vars(self).update(changes, output=output, device=output.device)
        self.head_shape, self.target_rows = tuple(output.weight.shape), output.vocab_size
        with installed(options, self, lambda: None):
            pass
        self._slots = torch.arange(self.slots, device=output.device)
        for slot in range(self.slots):
            self.runtime.started(slot, [])
        self._write(self._slots)

    def output_layer(self):
        return self.output

    def attach(self, runtime):
        self.runtime, self.head = runtime, runtime.head
        self.status, self.flush = runtime.status.to_json, runtime.flush

    def probe(self, states):
        return True

    def serve(self, states):
        """A cycle for every 16 states. The target always chooses as the exact head would."""
        for rows in states.split(self.slots):
            self.runtime.draft(rows, self.runtime.history.context(self._slots))
            self._write(chosen := self.output.logits(rows).argmax(1))
            self.runtime.answered(chosen.tolist())

    def rest(self):
        """Idle time, until nothing is left to do."""
        for _ in range(4):
            self.runtime.idle()
            if self.runtime._learner:
                self.runtime._learner.is_done(None)

    def _write(self, tokens):
        self.runtime.verified(self._slots, tokens[:, None], torch.ones_like(tokens))


class InProcess:
    """In the place of `HostProcess`, for tests that change what a refit does, or have many."""

    def __init__(self, resident, beside):
        self.call, self.close = lambda function, *args: function(resident, *args), lambda: None
