"""Small models of the architectures in transformers and torchvision, with a batch for each."""

import sys
import types
from collections.abc import Callable
from typing import NamedTuple

import torch

# torchvision's wheel has compiled ops that need CUDA's libtorch. The models do not use them, but
# this module fails without them.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("stub")

import torchvision  # noqa: E402
import transformers  # noqa: E402
from transformers.models.auto import modeling_auto  # noqa: E402

BATCH, TOKENS, VOCABULARY, PIXELS, CLASSES = 4, 8, 99, 32, 3
MOST_PARAMETERS = 32_000_000

# Each kind's tables of architectures in transformers.
KINDS = {
    "causal": ["CAUSAL_LM"],
    "masked": ["MASKED_LM"],
    "seq2seq": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "vision": ["IMAGE_CLASSIFICATION"],
    "speech": ["AUDIO_CLASSIFICATION", "SPEECH_SEQ_2_SEQ"],
}

# The smallest of each family, and the size of its images.
SMALL_IMAGES = (
    "alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet mnasnet0_5 "
    "mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 "
    "squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32"
)
TORCHVISION = dict.fromkeys(SMALL_IMAGES.split(), 64) | {"inception_v3": 80, "maxvit_t": 224}

SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim d_embed "
    "word_embed_proj_dim hidden_dim pooler_hidden_size true_hidden_size intra_bottleneck_size "
    "attention_hidden_size lru_width output_hidden_size projection_dim classifier_proj_size "
    "input_embedding_size output_embedding_size entity_emb_size cross_attention_hidden_size "
    "image_size",
    48: "intermediate_size d_ff ffn_dim n_inner d_inner dff ffn_hidden_size encoder_ffn_dim "
    "decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size feed_forward_size "
    "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size mlp_dim",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers num_attention_heads n_head n_heads num_heads "
    "num_key_value_heads num_kv_heads encoder_attention_heads decoder_attention_heads "
    "num_encoder_attention_heads num_decoder_attention_heads num_experts_per_tok moe_topk moe_k "
    "num_experts_per_token num_conv_pos_embedding_groups linear_num_key_heads "
    "linear_num_value_heads",
    16: "head_dim d_kv d_head v_head_dim kv_lora_rank q_lora_rank attention_head_size qk_head_dim "
    "kv_channels mamba_d_head num_conv_pos_embeddings linear_key_head_dim linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state chunk_size "
    "mamba_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "attention_window",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    64: "mamba_d_ssm max_position_embeddings n_positions max_target_positions",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size "
    "vocab_size_per_layer_input",
}
# What some configs leave open, but their models need.
UNSET = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


class Case(NamedTuple):
    model: torch.nn.Module
    loss: Callable  # of (a function that calls the model, one example)
    batch: Callable  # gives a new dict of tensors on each call


def names():
    """Such as "causal/gpt2"."""
    found = [f"{kind}/{name}" for kind in KINDS for name in _classes(kind)]
    return found + [f"torchvision/{name}" for name in TORCHVISION]


def _classes(kind):
    tables = (getattr(modeling_auto, f"MODEL_FOR_{name}_MAPPING_NAMES") for name in KINDS[kind])
    pairs = (pair for table in tables for pair in table.items())
    return {name: cls if isinstance(cls, str) else cls[0] for name, cls in pairs}


def _shrunken(settings, keep):
    """A config's dict with smaller sizes, apart from those in `keep`."""
    small = {name: size for size, listed in SIZES.items() for name in listed.split()}
    layers = settings.get("num_hidden_layers")
    result = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = _shrunken(value, keep)
        elif type(value) is int and value > 0 and name in small and name not in keep:
            value = min(value, small[name])
        elif value is None and name in UNSET:
            value = UNSET[name]
        elif name == "per_layer_config" and "num_hidden_layers" not in keep:
            value = None
        elif name in TOKEN_IDS:
            value = TOKEN_IDS[name]
        elif name == "conv_dim":
            value = [16] * len(value)
        elif name == "depths":
            value = [1] * len(value)
        elif isinstance(value, list) and len(value) == layers and layers > 2:
            value = [value[0], next((other for other in value if other != value[0]), value[0])]
        result[name] = value
    if result.get("qk_rope_head_dim") and "head_dim" in result:
        result["head_dim"] = result["qk_rope_head_dim"]
    return result


def _padded(lengths):
    mask = torch.arange(TOKENS) < torch.tensor(lengths)[torch.randperm(BATCH), None]
    return torch.randint(3, VOCABULARY, mask.shape) * mask, mask.long()


def _text(kind):
    ids, mask = _padded([TOKENS, TOKENS, 5, 3])
    batch = {"input_ids": ids, "attention_mask": mask}
    if kind == "seq2seq":
        ids, mask = _padded([TOKENS, 6, 4, 2])
    return batch | {"labels": ids.masked_fill(mask == 0, -100)}


def _speech(model):
    config, name = model.config, model.main_input_name
    if hasattr(config, "max_length") and hasattr(config, "num_mel_bins"):
        shape = config.max_length, config.num_mel_bins
    elif hasattr(config, "num_mel_bins"):
        shape = config.num_mel_bins, 2 * config.max_source_positions
    elif name == "input_features":
        shape = 40, getattr(config, "input_feat_per_channel", 160)
    else:
        shape = (4000,)
    batch = {name: torch.randn(BATCH, *shape)}
    if not hasattr(config, "num_mel_bins"):
        lengths = torch.tensor([4, 4, 3, 2])[torch.randperm(BATCH), None] * shape[0] // 4
        batch["attention_mask"] = (torch.arange(shape[0]) < lengths).long()
    if "Classification" in type(model).__name__:
        return batch | {"labels": torch.randint(CLASSES, (BATCH,))}
    return batch | {"labels": _text("seq2seq")["labels"]}


def _images(size, name):
    return {name: torch.randn(BATCH, 3, size, size), "labels": torch.randint(CLASSES, (BATCH,))}


def _own_loss(run, example):
    return run(**{name: tensor[None] for name, tensor in example.items()}).loss.sum()


def _cross_entropy(run, example):
    return torch.nn.functional.cross_entropy(run(example["x"][None]), example["labels"][None])


def _from_transformers(kind, name, keep):
    default = transformers.AutoConfig.for_model(name)
    cls = getattr(transformers, _classes(kind)[name])
    settings = _shrunken(default.to_dict(), keep)
    if kind in ("vision", "speech"):
        settings["id2label"] = {i: str(i) for i in range(CLASSES)}
    if kind == "seq2seq":
        settings |= TOKEN_IDS
    config = type(default).from_dict(settings)
    if kind == "causal" and not isinstance(config, cls.config_class):
        config = config.get_text_config()
    with torch.device("meta"):
        size = sum(tensor.numel() for tensor in cls(config).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    model = cls(config).float()
    if kind == "vision":
        size = getattr(getattr(config, "vision_config", config), "image_size", 2 * PIXELS)
        size = size if isinstance(size, int) else size[0]
        return Case(model, _own_loss, lambda: _images(size, "pixel_values"))
    return Case(model, _own_loss, lambda: _speech(model) if kind == "speech" else _text(kind))


def _from_torchvision(name):
    size = TORCHVISION[name]
    options = {"image_size": size} if name.startswith("vit") else {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": False}
    model = torchvision.models.get_model(name, num_classes=CLASSES, **options)
    if name.startswith("vit"):  # its head starts at zero, and so would most gradients
        model.encoder.layers = model.encoder.layers[:2]
        torch.nn.init.normal_(model.heads.head.weight, std=0.1)
    return Case(model, _cross_entropy, lambda: _images(size, "x"))


def candidates(full_name):
    """Functions that each try to make the case, the smallest first."""
    kind, name = full_name.split("/")
    if kind == "torchvision":
        return [lambda: _from_torchvision(name)]
    keeps = [
        (),
        ("image_size",),
        ("image_size", "embed_dim", "hidden_size", "num_attention_heads", "num_heads"),
        ("num_hidden_layers", "num_layers", "max_position_embeddings"),
    ]
    return [lambda keep=keep: _from_transformers(kind, name, keep) for keep in keeps]
