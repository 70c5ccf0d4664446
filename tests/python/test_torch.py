"""whelp.torch against torch.optim, on the device that WHELP_TEST_DEVICE names."""

import copy
import io
import os
import weakref

import pytest
import torch
import whelp.torch
from whelp import InputError, _torch_optimizer

DEVICE = name if (name := os.environ.get("WHELP_TEST_DEVICE", "")).startswith("cuda") else "cpu"
SHAPES = [(8, 5), (33,), (3, 4, 2), ()]
PEERS = {
    "AdamW": {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1},
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01},
    "Adagrad": {"lr": 0.1, "weight_decay": 0.01},
}


def twins(shapes=SHAPES):
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape).to(DEVICE)) for shape in shapes]
    return ours, copy.deepcopy(ours)


def give_gradients(*models, without=()):
    for index, alike in enumerate(zip(*models, strict=True)):
        gradient = torch.randn(alike[0].shape).to(DEVICE)
        for parameter in alike:
            parameter.grad = None if index in without else gradient.clone()


def assert_same(ours, theirs, tolerance=5e-6):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.fixture
def compiled(monkeypatch):
    """Grows by one for each program that is compiled."""
    programs, update = [], _torch_optimizer.Update
    monkeypatch.setattr(_torch_optimizer, "Update", lambda *args: programs.append(None) or update(*args))
    return programs


@pytest.mark.parametrize("name", PEERS)
def test_it_follows_pytorch_with_groups_a_schedule_and_missing_gradients(name):
    ours, theirs = twins()

    def groups(parameters):
        return [{"params": parameters[:2]}, {"params": parameters[2:3], "lr": 0.03, "weight_decay": 0.3}]

    optimizers = [
        getattr(whelp.torch, name)(groups(ours), **PEERS[name], max_norm=2),
        getattr(torch.optim, name)(groups(theirs), **PEERS[name]),
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]
    for step, without in enumerate([(3,), (3,), (1, 3), (3,), (0, 1, 2, 3), (2,), (), (1,), (), ()]):
        if step == 5:
            optimizers[0].add_param_group({"params": ours[3:], "lr": 0.02})
            optimizers[1].add_param_group({"params": theirs[3:], "lr": 0.02})
            if name == "Adagrad":  # PyTorch 2.11's makes its state only in its constructor
                optimizers[1].state[theirs[3]] = {"step": torch.tensor(0.0), "sum": torch.zeros_like(theirs[3])}
            schedules = []
        give_gradients(ours, theirs, without=without)
        norm = torch.nn.utils.clip_grad_norm_(theirs, 2)
        for each in optimizers + schedules:
            each.step()
        assert_same(ours, theirs)
        check = optimizers[0].last_check
        assert (check.norm.item() if check else 0) == pytest.approx(norm.item(), rel=1e-5)


def test_a_schedule_may_change_the_betas():
    ours, theirs = twins()
    optimizers = [whelp.torch.AdamW(ours), torch.optim.AdamW(theirs)]
    schedules = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20) for optimizer in optimizers]
    for _ in range(19):
        give_gradients(ours, theirs)
        for each in optimizers + schedules:
            each.step()
    assert_same(ours, theirs)


def test_muon_follows_pytorchs_and_gives_the_rest_to_adamw():
    ours, theirs = twins([(24, 8), (8, 24), (5,)])
    groups = [{"params": ours[:2]}, {"params": ours[2:], "hidden": False, "lr": 0.01}]
    optimizers = [
        whelp.torch.Muon(groups, lr=0.1),
        torch.optim.Muon(theirs[:2], lr=0.1),
        torch.optim.AdamW(theirs[2:], lr=0.01, weight_decay=0.1),
    ]
    for _ in range(3):
        give_gradients(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(ours[:2], theirs[:2], 0.01)  # PyTorch's products are in bf16
    assert_same(ours[2], theirs[2])


@pytest.mark.parametrize("shape", [(5,), (3, 8, 4), (6, 4, 3, 3)])
def test_muon_refuses_what_pytorchs_does(shape):
    matrix, other = twins([(4, 4), shape])[0]
    for kind in (torch.optim.Muon, whelp.torch.Muon):
        with pytest.raises(ValueError, match="2D parameters"):
            kind([matrix, other])
    optimizer = whelp.torch.Muon([matrix])
    with pytest.raises(InputError, match='"hidden": False'):
        optimizer.add_param_group({"params": [other]})
    optimizer.add_param_group({"params": [other], "hidden": False})
    assert len(optimizer.param_groups) == 2


def test_lamb_moves_a_tensor_by_the_rate_times_its_norm():
    ours, before = twins()
    give_gradients(ours)
    whelp.torch.Lamb(ours, lr=0.1).step()
    for new, old in zip(ours, before, strict=True):
        assert (new - old).norm().item() == pytest.approx(0.1 * old.norm().item(), rel=1e-4)


def test_loss_scaling_skips_an_overflow_and_grows_again():
    ours, theirs = twins([(5,)])
    optimizer = whelp.torch.AdamW(ours, loss_scale=whelp.torch.LossScaling(initial_scale=8, growth_interval=2))
    peer, scales = torch.optim.AdamW(theirs), []
    for factor in (1, torch.inf, 2, 3, 4):
        optimizer.scale(factor * ours[0].square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.last_check.found_inf.item() == (factor == torch.inf)
        scales.append(optimizer.scale(torch.ones(())).item())
        if factor != torch.inf:
            theirs[0].grad = 2 * factor * theirs[0].detach()
            peer.step()
    assert scales == [8, 4, 4, 8, 8]
    assert_same(ours, theirs)


def test_a_fixed_loss_scale_and_a_closure():
    weight = torch.nn.Parameter(torch.tensor([3.0], device=DEVICE))
    optimizer = whelp.torch.SGD([weight], lr=0.25, loss_scale=128)

    def closure():
        loss = weight.square().sum()
        optimizer.scale(loss).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 9
    assert (weight.item(), weight.grad.item()) == (1.5, 768)


@pytest.mark.parametrize("name", [*PEERS, "Lamb", "Muon"])
def test_a_saved_or_copied_optimizer_goes_on_exactly(name):
    def new(parameters):
        scaling = whelp.torch.LossScaling(initial_scale=2, growth_interval=2)
        return getattr(whelp.torch, name)(parameters, **PEERS.get(name, {}), max_norm=1, loss_scale=scaling)

    ours, _ = twins([(8, 5), (4, 4)])
    optimizer = new(ours)
    for without in [(), (1,), ()]:
        give_gradients(ours, without=without)
        optimizer.step()
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    resumed = new(loaded := copy.deepcopy(ours))
    resumed.load_state_dict(torch.load(file, map_location="cpu"))
    copied, duplicate = copy.deepcopy((ours, optimizer))
    for _ in range(2):
        give_gradients(ours, loaded, copied)
        for each in (optimizer, resumed, duplicate):
            each.step()
    assert_same([loaded, copied], [ours, ours], 0)
    assert resumed.state_dict()["loss_scaling"] == {"loss_scale": 8, "steps_without_overflow": 1}


@pytest.mark.parametrize("name", PEERS)
def test_it_takes_over_from_pytorch(name):
    ours, theirs = twins()
    peer = getattr(torch.optim, name)(theirs, **PEERS[name])
    for _ in range(2):
        give_gradients(theirs)
        peer.step()
    optimizer = getattr(whelp.torch, name)(ours := copy.deepcopy(theirs))
    optimizer.load_state_dict(copy.deepcopy(peer.state_dict()))
    give_gradients(ours, theirs)
    optimizer.step()
    peer.step()
    assert_same(ours, theirs)


def test_gradients_that_stay_are_compiled_for_once(compiled):
    ours, _ = twins()
    optimizer = whelp.torch.AdamW(ours)
    give_gradients(ours)
    for step in range(5):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        optimizer.step()
    assert len(compiled) == 1
    gradient = weakref.ref(ours[0].grad.untyped_storage())
    optimizer.zero_grad()
    assert gradient() is None


def test_gradients_that_never_settle_are_not_compiled_for_again_and_again(compiled):
    ours, theirs = twins()
    optimizer, peer, kept = whelp.torch.AdamW(ours), torch.optim.AdamW(theirs), []
    for _ in range(20):
        give_gradients(ours, theirs)
        kept += [parameter.grad for parameter in ours]
        optimizer.step()
        peer.step()
    assert_same(ours, theirs)
    assert len(compiled) == 5


def test_any_layout_of_gradients_and_channels_last():
    ours, theirs = twins([(4, 3, 2, 2), (5, 6), (9,)])
    optimizer, peer = whelp.torch.AdamW(ours, lr=0.1), torch.optim.AdamW(theirs, lr=0.1)
    for step in range(5):
        give_gradients(ours, theirs)
        if step == 1:
            ours[1].grad = ours[1].grad.T.contiguous().T
        if step == 2:
            ours[2].grad = torch.cat([ours[2].grad[:1], ours[2].grad])[1:]
        if step == 3:
            ours[0].data = ours[0].data.contiguous(memory_format=torch.channels_last)
        optimizer.step()
        peer.step()
        assert_same(ours, theirs)


def test_a_tied_weight_gets_one_step_and_a_cleared_state_starts_again():
    ours, theirs = twins([(4, 4)])
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizer = whelp.torch.AdamW(ours * 2, lr=0.1)
    for _ in range(2):
        give_gradients(ours, theirs)
        optimizer.step()
        torch.optim.AdamW(theirs, lr=0.1).step()
        optimizer.state.clear()
    assert_same(ours, theirs)


def test_autograd_notices_a_step():
    ours, _ = twins([(4,)])
    give_gradients(ours)
    loss = ours[0].square().sum()
    whelp.torch.SGD(ours).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_it_cannot_do_is_refused_by_name():
    def step(parameters, kind=whelp.torch.AdamW, **group):
        give_gradients(parameters)
        kind([{"params": parameters, **group}]).step()

    ours, before = twins()
    for group, message in [
        ({"amsgrad": True}, "has no option amsgrad"),
        ({"max_norm": 1}, "max_norm is for all groups"),
        ({"betas": (1, 0.9)}, "beta1 must be"),
        ({"lr": -1}, "the learning rate must be"),
        ({"kind": whelp.torch.Muon}, "Muon takes matrices"),
    ]:
        with pytest.raises(InputError, match=message):
            step(ours, **group)
    with pytest.raises(InputError, match=r"parameter 0 of group 0.*parameter 1 of group 0.*overlap"):
        step([ours[1], torch.nn.Parameter(ours[1].data[4:])])
    assert_same(ours, before, 0)

    for layer, message in [
        (torch.nn.Embedding(3, 2, sparse=True), "the gradient of weight of group 0 is sparse"),
        (torch.nn.Embedding(3, 2, dtype=torch.bfloat16), r"weight of group 0 is torch\.bfloat16"),
    ]:
        layer.to(DEVICE)(torch.tensor([1], device=DEVICE)).sum().backward()
        with pytest.raises(InputError, match=message):
            whelp.torch.SGD(layer.named_parameters()).step()


@pytest.mark.skipif(DEVICE == "cpu", reason="needs WHELP_TEST_DEVICE=cuda")
def test_a_step_is_ordered_within_a_side_stream():
    weight = torch.nn.Parameter(torch.zeros(1 << 26, device=DEVICE))
    weight.grad = torch.zeros_like(weight)
    optimizer, side = whelp.torch.SGD([weight], lr=1), torch.cuda.Stream(DEVICE)
    for total in (1, 2, 3):
        torch.cuda.synchronize(DEVICE)
        with torch.cuda.stream(side):
            torch.cuda._sleep(400_000_000)
            weight.grad.fill_(-1)
            optimizer.step()
            tail = weight.detach()[-1024:].clone()
            weight.grad.zero_()
            was_busy = not side.query()
        side.synchronize()
        assert tail.unique().tolist() == weight.unique().tolist() == [total]
    assert was_busy
