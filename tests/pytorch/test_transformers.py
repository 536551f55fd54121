"""Unmodified Hugging Face models, small and with random weights."""

import copy

import pytest
import torch
import transformers

from pytorch.beside import DEVICE, agree, same, trained

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
CLOSE = {"rtol": 2e-3, "atol": 2e-4}
IDS = torch.tensor([[0, 0, 5, 9, 3], [4, 8, 15, 16, 23]])


def llama():
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=2, pad_token_id=0, tie_word_embeddings=True)
    config.initializer_range = 0.5
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"repetition_penalty": 1.3, "cache_implementation": "static"}]
)
def test_generate_gives_pytorchs_tokens(options):
    agree(
        lambda model, ids: model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=6, **options),
        llama(),
        IDS,
    )


def test_sampling_in_bfloat16_follows_the_seed():
    model, found = llama().to(DEVICE, torch.bfloat16), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        found.append(
            model.generate(IDS[1:].to(DEVICE), do_sample=True, top_k=20, top_p=0.95, max_new_tokens=8).tolist()
        )
    assert found[0] == found[1] != found[2]


def distilbert():
    sizes = {"vocab_size": 50, "dim": 16, "hidden_dim": 32, "n_layers": 2, "n_heads": 2}
    config = transformers.DistilBertConfig(**sizes, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
    return transformers.DistilBertForSequenceClassification(config), IDS, (IDS > 0).long()


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return transformers.ResNetForImageClassification(config), torch.randn(2, 3, 32, 32)


@pytest.mark.parametrize("build", [distilbert, resnet])
def test_fine_tuning_gives_pytorchs_losses(build):
    def work(model, labels, *inputs):
        optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        return trained(model, lambda model: model(*inputs, labels=labels).loss, optimiser)

    model, *inputs = build()
    agree(work, model, torch.tensor([0, 1]), *inputs, **CLOSE)


def test_a_pipeline_and_a_saved_model(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "far", "away"]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)).eval()
    expected = transformers.pipeline("fill-mask", model, tokenizer=tokenizer, device="cpu")("far [MASK]")
    found = transformers.pipeline("fill-mask", model, tokenizer=tokenizer, device=DEVICE)("far [MASK]")
    assert model.device.type == DEVICE and [x["token"] for x in found] == [x["token"] for x in expected]
    model.save_pretrained(tmp_path)
    same(dict(transformers.BertForMaskedLM.from_pretrained(tmp_path).state_dict()), dict(model.state_dict()))
    placed = transformers.BertForMaskedLM.from_pretrained(tmp_path, device_map=DEVICE, use_kernels=False)
    assert placed.device.type == DEVICE
    same(placed(IDS.to(DEVICE)).logits, model(IDS.to(DEVICE)).logits)


def test_a_trainer_gives_pytorchs_losses_and_resumes(tmp_path, monkeypatch):
    data = [{"input_ids": torch.randint(50, (5,)), "labels": n % 2} for n in range(32)]

    def losses(model, device, **options):
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", device)
        settings = {"num_train_epochs": 1, "learning_rate": 0.01, "logging_steps": 1, "save_steps": 2}
        arguments = transformers.TrainingArguments(str(tmp_path / device), report_to=[], **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train(**options)
        assert model.device.type == device
        return [entry["loss"] for entry in trainer.state.log_history[:-1]]

    model = distilbert()[0]
    expected = losses(copy.deepcopy(model), "cpu")
    assert losses(model, DEVICE) == pytest.approx(expected, rel=1e-3) and len(expected) == 4
    resumed = losses(model, DEVICE, resume_from_checkpoint=str(tmp_path / DEVICE / "checkpoint-2"))
    assert resumed == pytest.approx(expected, rel=1e-3)
