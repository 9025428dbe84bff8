"""An engine with no models: the test gives each cycle's states, and the target's tokens."""

import torch

from rdk.kernels.context import History
from rdk.serving.engine import Cycle
from rdk.serving.install import installed
from rdk.store.manifest import Models, Serving


class MockEngine:
    """A chain of one step, for 32 requests that never end."""

    models, serving, draft_revision = Models("target", "draft", "EAGLE"), Serving(), None
    steps = topk = steps_ahead = 1
    is_first_rank = fixed_shape = True
    samples_drafts = has_metrics = bypasses = False
    REQUESTS = 32

    def __init__(self, options, output, **changes):
        vars(self).update(changes, output=output, device=output.device)
        self.head_shape = tuple(output.weight.shape)
        self.history = History(self.REQUESTS, output.vocab_size, output.device)
        self.slots, self.chosen = torch.arange(self.REQUESTS, device=output.device), None
        with installed(options, self, lambda: None):
            pass

    def output_layer(self):
        return self.output

    def draft_with(self, head):
        self.head = head

    def probe(self, states):
        return True

    def describe(self, hook):
        self.status = hook

    def watch_weights(self, before, changed):
        self.before_weights_change, self.weights_changed = before, changed

    def watch_drafts(self, on_states, on_cycle, with_context):
        self.on_states, self.on_cycle = on_states, on_cycle

    def watch_results(self, on_accepted, on_idle):
        self.on_accepted, self.on_idle = on_accepted, on_idle

    def watch_requests(self, on_answer, on_idle, on_flush):
        self.flush = on_flush

    def serve(self, states):
        """A cycle for every 32 states. The target always chooses as the exact head would."""
        names = [str(slot) for slot in range(self.REQUESTS)]
        for rows in states.split(self.REQUESTS):
            tokens = self.slots[:, None] if self.chosen is None else self.chosen
            self.history.extend(self.slots, tokens, 1)
            if not self.bypasses:
                self.on_states(0, rows[:, None], None)
            context = self.history.context(self.slots)
            self.on_cycle(Cycle(names, tokens, torch.ones_like(self.slots), context))
            self.chosen = self.output.logits(rows).argmax(1, keepdim=True)

    def rest(self):
        """Idle time, until nothing is left to do."""
        learner = self.on_idle.__self__._learner
        for _ in range(4):
            self.on_idle()
            if learner:
                learner.settle()
