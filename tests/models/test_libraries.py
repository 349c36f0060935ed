"""Recorded and optimised inside the libraries that people use, unedited. Every steady call runs our kernels."""

import copy
import random
import string

import pytest
import torch
import transformers

import kernelwright

QUICK = {"budget": 0, "timing": False, "baselines": ("eager",)}
BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 31}
BERT |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}


@pytest.fixture
def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    return transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})


def texts(count, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 25))) for _ in range(count)]


def classifier():
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(transformers.BertConfig(**BERT))


def assert_only_kernels(fast):
    assert fast.kernelwright.usage.kernel_calls and not fast.kernelwright.usage.reasons


def test_sentence_transformers_encode(tmp_path, tokenizer):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    transformers.BertModel(transformers.BertConfig(**BERT)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu")
    with kernelwright.record(model) as calls:
        model.encode(texts(21, 0), batch_size=6)
    fast = kernelwright.optimize(model, calls, **QUICK)
    torch.testing.assert_close(*(each.encode(texts(17, 1), batch_size=8) for each in (fast, model)), atol=1e-4, rtol=0)
    assert_only_kernels(fast)


def test_a_pipeline(tokenizer):
    pipe = transformers.pipeline("text-classification", classifier().eval(), tokenizer=tokenizer, device="cpu")
    expected = pipe(texts(9, 1))
    with kernelwright.record(pipe.model) as calls:
        pipe(texts(5, 0))
    pipe.model = kernelwright.optimize(pipe.model, calls, **QUICK)
    assert [each["score"] for each in pipe(texts(9, 1))] == pytest.approx([x["score"] for x in expected], abs=1e-4)
    assert_only_kernels(pipe.model)


def test_trainer_with_accumulation_checkpointing_autocast_evaluation_and_resuming(tmp_path, tokenizer):
    rows = [{**tokenizer(text), "labels": at % 2} for at, text in enumerate(texts(14, 0))]

    def trained(model, name, resume=None):
        settings = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 2}
        settings |= {
            "max_steps": 4,
            "gradient_checkpointing": True,  # each run adds a hook
            "save_steps": 2,
            "optim": "sgd",
            "learning_rate": 0.1,
        }
        arguments = transformers.TrainingArguments(
            tmp_path / name, use_cpu=True, bf16=True, disable_tqdm=True, **settings
        )
        trainer = transformers.Trainer(model, arguments, None, rows, rows, processing_class=tokenizer)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.evaluate()["eval_loss"]

    model = classifier()
    start = copy.deepcopy(model.state_dict())
    with kernelwright.record(model) as calls:
        expected = trained(model, "eager")
    model.load_state_dict(start)
    fast = kernelwright.optimize(model, calls, **QUICK)
    assert trained(fast, "fast") == pytest.approx(expected, abs=0.02)
    assert trained(fast, "resumed", str(tmp_path / "fast" / "checkpoint-2")) == pytest.approx(expected, abs=0.02)
    assert_only_kernels(fast)
    assert fast.report.policy["autocast"] == "bfloat16"


def test_lora_with_adapters_switched(tokenizer):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False)
    model = peft.get_peft_model(classifier(), config, "first")
    model.add_adapter("second", copy.deepcopy(config))

    def answers(model, seed):
        found, batch = [], dict(tokenizer(texts(3, seed), padding="max_length", max_length=30, return_tensors="pt"))
        for name in ("first", "second"):
            model.eval().set_adapter(name)
            with torch.no_grad():
                found.append(model(**batch).logits)
        return found

    with kernelwright.record(model) as calls:
        answers(model, 0)
    fast = kernelwright.optimize(model, calls, **QUICK)
    torch.testing.assert_close(answers(fast, 1), answers(model, 1), atol=1e-4, rtol=0)
    assert_only_kernels(fast)


def test_a_diffusers_pipeline():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=2, **blocks).eval()
    pipe = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    pipe.set_progress_bar_config(disable=True)

    def images(steps):
        return pipe(2, torch.Generator().manual_seed(0), num_inference_steps=steps, output_type="np").images

    with kernelwright.record(unet) as calls:
        images(2)
    expected, pipe.unet = images(3), kernelwright.optimize(unet, calls, **QUICK)
    torch.testing.assert_close(images(3), expected, atol=1e-3, rtol=0)
    assert_only_kernels(pipe.unet)
