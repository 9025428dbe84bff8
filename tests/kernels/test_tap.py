"""Noting states and labelling them, in torch and in Triton. Each state holds its own number."""

import pytest
import torch

from rdk.kernels import reference, reference_tap, tap
from rdk.kernels.context import Context, History
from rdk.kernels.samples import ACCEPTED, FILLED, FOREIGN, NOTED, REQUEST_SHIFT, Samples

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensor(values, dtype=torch.long):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


class Server:
    """Tokens from 40 on are foreign."""

    def __init__(self, kernels, size=64):
        self.kernels, self.history = kernels, History(40, 50, torch.device(DEVICE))
        self.samples = Samples.empty(size, torch.zeros(3, device=DEVICE))

    def start(self, slot, tokens, request):
        self.history.start(slot, tokens[:-1], request)
        self.verify([slot], [tokens[-1:]], [1])

    def draft(self, slots, states, branch=None, **more):
        branch = None if branch is None else tensor(branch, torch.int32)
        hidden = tensor(states, torch.float32)[:, None].repeat(1, 3)
        context = self.history.context(tensor(slots), branch, **more)
        self.kernels.note(self.samples, self.history, context, hidden)

    def verify(self, slots, tokens, counts):
        foreign = (torch.arange(50, device=DEVICE) >= 40).to(torch.int8)
        verified = tensor(slots), tensor(tokens), tensor(counts, torch.int32)
        self.kernels.verified(self.samples, self.history, *verified, foreign, True)

    @property
    def labels(self):
        filled = self.samples.tally[FILLED]
        states, ids = self.samples.states[:filled], self.samples.ids[:filled]
        assert torch.equal(states[:, 0], states[:, 2])
        return dict(zip(states[:, 0].int().tolist(), ids.tolist(), strict=True))


@pytest.fixture(params=[reference_tap, tap], ids=["torch", "triton"])
def server(request):
    return Server(request.param)


def test_labels_follow_the_branch_that_the_target_accepted(server):
    text = [7, 8, 9, 5, 7, 8]
    server.start(1, text, 1)
    server.start(3, [4, 4], 2)
    server.draft([1, 3], [100, 200])  # at the end of the last cycle, and so in other rows
    server.draft([3, 1], [1, 2, 3, 4], [[4], [6], [2], [9]])
    server.draft([3, 1], [5, 6, 7, 8], [[6, 1], [6, 2], [2, 5], [9, 5]])
    server.verify([3, 1], [[4, 3, 6, 1], [9, 5, 7, 0]], [2, 3])
    labelled = {100: 9, 4: 5, 8: 7, 200: 4, 1: 3}
    assert server.labels == dict.fromkeys(range(1, 9), -1) | labelled
    for cell, drafts in ((0, []), (5, [9]), (9, [9, 5])):
        alone = reference.match(Context.of(tensor([text + drafts])), 1)
        assert server.samples.matches[cell, 0] == server.samples.ids[cell]
        torch.testing.assert_close(server.samples.evidence[cell], alone.evidence[0])
    assert server.history.tokens[1, : server.history.lengths[1]].tolist() == [*text, 9, 5, 7]


def test_a_shorter_draft_labels_nothing_that_an_earlier_cycle_left(server):
    server.start(0, [1, 2], 1)
    for depth in range(3):
        server.draft([0], [depth], [[5, 6, 7]], drafted=tensor(depth))
    server.verify([0], [[4, 0, 0, 0]], [1])
    server.draft([0], [10], [[5, 6, 7]], drafted=tensor(0))
    server.verify([0], [[5, 6]], [2])  # the very branch of state 1
    assert server.labels == {0: 4, 1: -1, 2: -1, 10: 5}


def test_a_blocks_states_are_labelled_as_far_as_its_drafts_held(server):
    server.start(2, [1, 2], 1)
    server.draft([2], [0, 1, 2, 3], is_block=True)
    server.verify([2], [[41, 6, 45, 0, 0]], [3])
    assert server.labels == {0: 41, 1: 6, 2: 45, 3: -1}
    assert server.samples.tally[[ACCEPTED, FOREIGN]].tolist() == [2, 1]  # the last is the target's


def test_padding_unfinished_prompts_and_what_is_no_traffic_leave_no_trace(server):
    server.start(1, [1, 2], 0)
    server.history.start(2, [1, 2, 3], 1)
    server.verify([2], [[0]], [0])  # an earlier chunk of its prompt
    server.draft([0, 1, 2, -1], [1, 2, 3, 4])
    server.verify([1, 2], [[5, 6], [7, 0]], [2, 1])
    assert server.labels == {} and server.samples.tally[ACCEPTED] == 0


def test_a_slots_next_request_labels_nothing_of_the_last(server):
    server.start(0, [1, 2], 1)
    server.draft([0], [1])
    server.start(0, [3, 4], 2)
    server.draft([0], [2])
    server.verify([0], [[9]], [1])
    assert server.labels == {1: -1, 2: 9}


def test_the_rows_of_a_large_batch_take_turns_until_it_is_full(server):
    for slot in range(40):
        server.history.start(slot, [1], -slot - 1)  # as after its first token
    for step in range(6):
        server.draft(range(40), range(100 * step, 100 * step + 40))
    assert len(server.labels) == 64 and sum(state < 100 for state in server.labels) == NOTED
    assert len((server.samples.keys[:64] >> REQUEST_SHIFT).unique()) == 40
