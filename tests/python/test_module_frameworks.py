"""Training frameworks reach the original's weights with an optimized model."""

import copy

import gymnasium
import lightning
import pytest
import torch
import transformers
from stable_baselines3 import SAC
from timm.optim import create_optimizer_v2

import graphopt
from modules import WEIGHTS, assert_close, bert, bert_batch, side_by_side

EXAMPLES = [{key: value[i] for key, value in bert_batch(10).items()} for i in range(10)]


def prepared(weights):
    """BERT, captured whole. Without `weights`, the original."""
    if weights is None:
        return bert()
    model = graphopt.optimize_module(
        bert(), bert_batch(), weights=weights, options={"strict": True}
    )
    attention = model.bert.encoder.layer[0].attention.self
    projections = [attention.query.weight, attention.key.weight, attention.value.weight]
    assert side_by_side(projections) == (weights == "packed")
    return model


@WEIGHTS
def test_hugging_faces_trainer(weights, tmp_path):
    def train(weights):
        settings = transformers.TrainingArguments(
            tmp_path / str(weights),
            per_device_train_batch_size=4,
            max_steps=6,
            learning_rate=1e-2,
            adam_epsilon=1e-4,
            weight_decay=0.1,
            save_steps=3,
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(prepared(weights), settings, train_dataset=EXAMPLES)
        trainer.train()
        saved = tmp_path / str(weights) / "checkpoint-6"
        loaded = transformers.AutoModelForSequenceClassification.from_pretrained(saved)
        loss = trainer.evaluate(EXAMPLES)["eval_loss"]
        return trainer.model.state_dict(), loaded.state_dict(), loss

    assert_close(train(weights), train(None))


class Classifier(lightning.LightningModule):
    def __init__(self, weights):
        super().__init__()
        self.model = prepared(weights)

    def training_step(self, batch):
        return self.model(**batch).loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-4)


@WEIGHTS
@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_a_plain_checkpoint(weights, tmp_path):
    def fit(weights, epochs, checkpoint=None):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
        batches = torch.utils.data.DataLoader(EXAMPLES, batch_size=4)
        trainer.fit(Classifier(weights), batches, batches, ckpt_path=checkpoint)
        return trainer

    fit(None, 1).save_checkpoint(path := tmp_path / "plain.ckpt")
    assert_close(*(fit(each, 3, path).model.state_dict() for each in (weights, None)))


@WEIGHTS
@pytest.mark.parametrize("name", ["adamw", "lamb", "adafactor"])
def test_timms_optimizers(name, weights):
    def train(model):
        # Doubles, since the keys' biases have gradients of pure rounding, which these scale up.
        optimizer = create_optimizer_v2(model.double(), name, lr=1e-2, weight_decay=0.1, eps=1e-6)
        for seed in range(5):
            optimizer.zero_grad()
            model(**bert_batch(seed=seed)).loss.backward()
            optimizer.step()
        return model.state_dict()

    assert_close(train(prepared(weights)), train(prepared(None)), 1e-8)


@WEIGHTS
@pytest.mark.filterwarnings("ignore:graphopt changed nothing")
def test_stable_baselines_sac_and_its_target_network(weights):
    def learn(weights):
        policy = {"n_critics": 4, "net_arch": [16, 16]}
        environment = gymnasium.make("Pendulum-v1")
        agent = SAC("MlpPolicy", environment, policy_kwargs=policy, batch_size=16, seed=0, tau=0.1)
        for name in ("critic", "critic_target") if weights else ():
            with torch.set_grad_enabled(name == "critic"):
                critic = graphopt.optimize_module(
                    getattr(agent, name),
                    (torch.zeros(16, 3), torch.zeros(16, 1)),
                    weights=weights,
                    options={"strict": True, "profit": "always"},
                )
            setattr(agent, name, critic), setattr(agent.policy, name, critic)
        before = copy.deepcopy(agent.critic_target.state_dict())
        agent.learn(agent.learning_starts + 20)
        assert not torch.equal(agent.critic_target.qf0[0].weight, before["qf0.0.weight"])
        layers = [network[0].weight for network in agent.critic_target.q_networks]
        assert side_by_side(layers) == (weights == "packed")
        return agent.policy.state_dict()

    assert_close(learn(weights), learn(None))
