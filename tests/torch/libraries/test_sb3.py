"""Accelerated RecurrentPPO against stock."""

import copy
import pickle

import numpy as np
import pytest
import torch

from processes import run_python
from recurra.torch import accelerate, explain, restore
from torch_models import assert_close

pytestmark = pytest.mark.slow

POLICIES = {
    "separate": {},
    "shared": {"shared_lstm": True, "enable_critic_lstm": False},
    "no critic": {"enable_critic_lstm": False},
    "two layers": {"n_lstm_layers": 2},
}


def ppo(policy="MlpLstmPolicy", **options):
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    options |= {"lstm_hidden_size": 16}
    sizes = {"n_steps": 32, "batch_size": 32, "n_epochs": 2, "learning_rate": 0.01}
    env = make_vec_env("CartPole-v1", 2)
    return RecurrentPPO(policy, env, policy_kwargs=options, seed=0, device="cpu", **sizes)


def batch(policy, starts):
    """The arguments of `get_distribution`, for three sequences of five steps."""
    shape = policy.lstm_actor.num_layers, 3, 16
    episode_starts = torch.zeros(15).index_fill(0, torch.tensor(starts, dtype=int), 1)
    return torch.randn(15, 4), (torch.randn(shape), torch.randn(shape)), episode_starts


@pytest.mark.parametrize("options", POLICIES.values(), ids=POLICIES)
def test_learn_gives_the_same_weights(options):
    before = ppo(**options).policy.lstm_actor.weight_hh_l0
    stock, ours = ppo(**options).learn(192), accelerate(ppo(**options)).learn(192)
    assert (ours.policy.lstm_actor.weight_hh_l0 - before).abs().max() > 5e-4
    assert_close(list(ours.policy.parameters()), list(stock.policy.parameters()))
    states = None, None
    for k, observation in enumerate(np.random.default_rng(0).normal(size=(4, 2, 4))):
        actions, states = zip(
            *(
                model.predict(observation, state, np.array([k == 2, False]), deterministic=True)
                for model, state in zip((ours, stock), states, strict=True)
            ),
            strict=True,
        )
        np.testing.assert_array_equal(*actions)
        np.testing.assert_allclose(*states, atol=1e-5)


@pytest.mark.parametrize("starts", [[], [0, 10], [0, 2, 3, 14]], ids=str)
def test_a_rollout_is_one_call(starts):
    stock = ppo(n_lstm_layers=2).policy
    ours, arguments = accelerate(copy.deepcopy(stock)), batch(stock, starts)

    def results(policy):
        distribution, states = policy.get_distribution(*arguments)
        logits = distribution.distribution.logits
        total = logits[:, 0].sum() + states[1].sum()
        return [logits, *states, *torch.autograd.grad(total, list(policy.lstm_actor.parameters()))]

    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours:
        assert [call.backend for call in explain(twin.get_distribution, *arguments)] == ["cpu"]
        assert_close(results(twin), results(stock))
    restore(ours.lstm_actor)
    assert_close(results(ours), results(stock))
    assert vars(restore(ours)).keys() == vars(stock).keys()


def test_a_forced_choice_and_restore():
    model = accelerate(ppo(), backend="vendor")
    call = model.policy.get_distribution, *batch(model.policy, [0])
    assert [each.backend for each in explain(*call)] == ["vendor"]
    assert restore(model) is model and not explain(*call)
    assert "_get_samples" not in vars(model.rollout_buffer)


def test_padding_is_skipped_only_where_sb3_masks_it():
    from sb3_contrib.ppo_recurrent import MlpLstmPolicy

    class Unmasked(MlpLstmPolicy):
        def evaluate_actions(self, *arguments):
            values, *rest = super().evaluate_actions(*arguments)
            return values - values.mean(), *rest

    def zero_outputs(model):
        counts = []
        lstm = model.policy.lstm_actor
        lstm.register_forward_hook(lambda _, x, y: counts.append(int((y[0] == 0).all(-1).sum())))
        model.learn(64)
        return sum(counts)

    assert zero_outputs(accelerate(ppo())) > 0
    assert zero_outputs(accelerate(ppo(Unmasked))) == 0


def test_its_files_load_without_recurra(tmp_path):
    model = accelerate(ppo()).learn(64)
    assert next(pickle.loads(pickle.dumps(model.rollout_buffer)).get(32)).mask.sum() == 32
    model.save(tmp_path / "model.zip")
    model.policy.save(tmp_path / "policy.pt")
    np.save(tmp_path / "state.npy", model.predict(np.ones(4))[1])
    code = """
        import sys
        sys.modules["recurra"] = None
        import numpy as np, sb3_contrib, torch
        state = sb3_contrib.RecurrentPPO.load(sys.argv[1] + "/model.zip").predict(np.ones(4))[1]
        np.testing.assert_allclose(state, np.load(sys.argv[1] + "/state.npy"), atol=1e-5)
        torch.load(sys.argv[1] + "/policy.pt", weights_only=False)
    """
    run_python(code, str(tmp_path))


def test_another_hook_is_left(monkeypatch, caplog):
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy as Policy

    class Own(Policy):
        def _process_sequence(self, *arguments):
            return Policy._process_sequence(*arguments)

    policy = accelerate(ppo(Own)).policy
    assert "left policy (Own), as it has its own _process_sequence" in caplog.text
    assert len(explain(policy.get_distribution, *batch(policy, [0]))) == 5
    monkeypatch.setattr(Policy, "_process_sequence", staticmethod(lambda features, lstm: None))
    assert "_process_sequence" not in vars(accelerate(ppo()).policy)
    assert "this version of its library has no _process_sequence(" in caplog.text
