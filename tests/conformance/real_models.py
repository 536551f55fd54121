"""Real Hugging Face weights through unmodified `transformers`, on the tensorwire device against the CPU."""

import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

import tensorwire.torch  # noqa: F401
from pytorch.beside import DEVICE, agree, same, trained

pytestmark = [pytest.mark.usefixtures("session"), pytest.mark.timeout(600)]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = ["The cat sat on the mat.", "A tensor lives on the server, far from the laptop that asked for it."]


def chat(dtype):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=dtype), prompt, tokenizer


def test_greedy_tokens_are_pytorchs_and_only_generates_own_reads_wait(session, monkeypatch):
    model, prompt, _ = chat(torch.float32)
    options = {"do_sample": False, "min_new_tokens": 16, "max_new_tokens": 16}
    expected, reads = model.generate(prompt, **options), []
    for name in "__bool__", "__int__", "__index__", "item", "tolist":
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, method=method: reads.append(not x.is_cpu) or method(x))
    model, prompt, before = model.to(DEVICE), prompt.to(DEVICE), session.round_trips
    found = model.generate(prompt, **options)
    assert session.round_trips - before == sum(reads)
    same(found, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sampling_answers_the_question(dtype):
    model, prompt, tokenizer = chat(dtype)
    torch.manual_seed(0)
    found = model.to(DEVICE).generate(prompt.to(DEVICE), do_sample=True, temperature=0.5, top_p=0.9, max_new_tokens=12)
    assert "Paris" in tokenizer.decode(found[0])


def test_sentence_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(name)
        agree(lambda model, batch: model(**batch).last_hidden_state, model, batch, rtol=1e-3, atol=1e-4)


def fine_tunes_as_pytorch(model, batch, rate):
    def work(model, batch, labels):
        optimiser = torch.optim.AdamW(model.parameters(), rate)
        return trained(model, lambda model: model(**batch, labels=labels).loss, optimiser)[0]

    agree(work, model.train(), batch, torch.tensor([0, 1]), rtol=0.01, atol=1e-3)


def test_fine_tuning_resnet_50():
    torch.manual_seed(0)
    name, photographs = "microsoft/resnet-50", list(map(Image.fromarray, load_sample_images().images))
    model = transformers.AutoModelForImageClassification.from_pretrained(
        name, num_labels=2, ignore_mismatched_sizes=True
    )
    batch = transformers.ConvNextImageProcessorPil.from_pretrained(name)(photographs, return_tensors="pt")
    fine_tunes_as_pytorch(model, batch, 1e-4)


def test_fine_tuning_distilbert():
    torch.manual_seed(0)
    name, no_dropout = "distilbert/distilbert-base-uncased", ("dropout", "attention_dropout", "seq_classif_dropout")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **dict.fromkeys(no_dropout, 0.0))
    batch = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    fine_tunes_as_pytorch(model, batch, 2e-5)


def test_a_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    found, expected = (
        transformers.pipeline(model=name, task="sentiment-analysis", device=d)(SENTENCES) for d in (DEVICE, "cpu")
    )
    assert found == [{"label": x["label"], "score": pytest.approx(x["score"], abs=1e-4)} for x in expected]
