"""Tiny Hugging Face detectors with random weights, and processors of their published sizes."""

import torch
import transformers as hf

CLASSES = ["disc", "square", "triangle"]
_LABELS = {"id2label": dict(enumerate(CLASSES))}
_TRANSFORMER = {"d_model": 32, "decoder_ffn_dim": 16, "decoder_layers": 2}
_ENCODER = {"encoder_ffn_dim": 16, "encoder_layers": 1}
_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_HYBRID_ENCODER = {
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [16] * 3,
    "decoder_in_channels": [32] * 3,
}
_TEXT = _VIT | {"intermediate_size": 16, "num_hidden_layers": 1}


def make_resnet_config(out_indices=(4,)):
    return hf.ResNetConfig(
        embedding_size=4,
        hidden_sizes=[4, 16, 16, 16],
        depths=[1] * 4,
        out_indices=list(out_indices),
    )


def make_hgnet_config(out_indices=(2, 3, 4)):
    return hf.HGNetV2Config(
        hidden_sizes=[16] * 4,
        stem_channels=[3, 4, 4],
        stage_in_channels=[4, 16, 16, 16],
        stage_mid_channels=[4] * 4,
        stage_out_channels=[16] * 4,
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        out_indices=list(out_indices),
    )


def get_config_options(model_type):
    """The arguments that make the config of `model_type` tiny. Queries and strides stay."""
    match model_type:
        case "detr" | "conditional_detr" | "table-transformer":
            return _TRANSFORMER | _ENCODER | {"backbone_config": make_resnet_config()}
        case "dab-detr":
            sizes = {"hidden_size": 32, "decoder_ffn_dim": 16, "decoder_layers": 2}
            return sizes | _ENCODER | {"backbone_config": make_resnet_config()}
        case "deformable_detr":
            backbone = {"backbone_config": make_resnet_config(), "num_feature_levels": 2}
            return _TRANSFORMER | _ENCODER | backbone
        case "yolos":
            return _TEXT | {"num_attention_heads": 1}
        case "rt_detr" | "rt_detr_v2":
            backbone = hf.RTDetrResNetConfig(
                embedding_size=4,
                hidden_sizes=[4, 16, 16, 16],
                depths=[1] * 4,
                out_indices=[2, 3, 4],
            )
            return _TRANSFORMER | _ENCODER | _HYBRID_ENCODER | {"backbone_config": backbone}
        case "d_fine" | "deimv2" | "pp_doclayout_v2":
            options = {"backbone_config": make_hgnet_config()}
            if model_type == "pp_doclayout_v2":
                options["class_thresholds"] = [0.5] * len(CLASSES)
                options["class_order"] = list(range(len(CLASSES)))
                sizes = {"hidden_size": 48, "coordinate_size": 8, "shape_size": 8}
                options["reading_order_config"] = _TEXT | sizes
            return _TRANSFORMER | _ENCODER | _HYBRID_ENCODER | options
        case "lw_detr" | "rf_detr":
            backbone = _VIT | {"out_indices": [1, 2]}
            if model_type == "lw_detr":
                backbone |= {"image_size": 1024, "window_block_indices": [0, 1], "mlp_ratio": 1}
                options = {"projector_scale_factors": [1.0]}
            else:
                backbone |= {"image_size": 560, "patch_size": 14, "num_windows": 4}
                options = {}
            vit_type = "lw_detr_vit" if model_type == "lw_detr" else "rf_detr_dinov2"
            options["backbone_config"] = backbone | {"model_type": vit_type}
            heads = {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
            return _TRANSFORMER | heads | options | {"group_detr": 2}
    raise NotImplementedError(f"Add a tiny config of {model_type} here.")


def make_processor(model_type):
    match model_type:
        case "detr" | "table-transformer":
            return hf.DetrImageProcessor()
        case "conditional_detr" | "dab-detr":
            return hf.ConditionalDetrImageProcessor()
        case "deformable_detr":
            return hf.DeformableDetrImageProcessor()
        case "yolos":
            return hf.YolosImageProcessor(size={"shortest_edge": 512, "longest_edge": 1333})
        case "lw_detr":
            return hf.DeformableDetrImageProcessor(size={"height": 640, "width": 640})
        case "rf_detr":
            return hf.RfDetrImageProcessor(size={"height": 560, "width": 560})
        case "pp_doclayout_v2":
            return hf.PPDocLayoutV2ImageProcessor()
    return hf.RTDetrImageProcessor()


def write_model(directory, model_type, processor=None, **options):
    """Save a detector of `model_type` with `processor`, by default one of its published size."""
    torch.manual_seed(0)
    options = get_config_options(model_type) | _LABELS | options
    config = hf.AutoConfig.for_model(model_type, **options)
    hf.AutoModelForObjectDetection.from_config(config).save_pretrained(directory)
    (processor or make_processor(model_type)).save_pretrained(directory)
    return str(directory)


def write_owl(directory, model_type):
    """Save an OWLv2 or an OWL-ViT, whose tokenizer has one token per letter."""
    torch.manual_seed(0)
    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    tokens = ["!", *letters, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = hf.CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=16)
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=_TEXT | {"vocab_size": len(tokens)},
        vision_config=_TEXT | {"image_size": 96, "patch_size": 16},
        projection_dim=16,
    )
    model = hf.AutoModelForZeroShotObjectDetection.from_config(config)
    for parameter in [*model.class_head.parameters(), *model.box_head.parameters()]:
        parameter.data.normal_(0, 0.1)  # the default saturates the scores
    model.save_pretrained(directory)
    size = {"height": 96, "width": 96}
    if model_type == "owlv2":
        processor = hf.Owlv2Processor(hf.Owlv2ImageProcessor(size=size), tokenizer)
    else:
        processor = hf.OwlViTProcessor(hf.OwlViTImageProcessor(size=size), tokenizer)
    processor.save_pretrained(directory)
    return str(directory)


def write_grounding_dino(directory, words):
    """Save a Grounding DINO whose tokenizer has a token for each of `words`."""
    torch.manual_seed(0)
    # The model has BERT's ids of the special tokens built in.
    special_tokens = {
        0: "[PAD]",
        100: "[UNK]",
        101: "[CLS]",
        102: "[SEP]",
        103: "[MASK]",
        1012: ".",
    }
    tokens = special_tokens | dict(enumerate(words, 1))
    vocabulary = {tokens.get(index, f"[unused{index}]"): index for index in range(1030)}
    config = hf.GroundingDinoConfig(
        backbone_config=make_resnet_config((2, 3, 4)),
        text_config=_TEXT | {"model_type": "bert", "vocab_size": len(vocabulary)},
        num_queries=20,
        max_text_len=16,
        **_TRANSFORMER,
        **_ENCODER,
    )
    hf.GroundingDinoForObjectDetection(config).save_pretrained(directory)
    image_processor = hf.GroundingDinoImageProcessor(size={"shortest_edge": 64, "longest_edge": 99})
    processor = hf.GroundingDinoProcessor(image_processor, hf.BertTokenizer(vocab=vocabulary))
    processor.save_pretrained(directory)
    return str(directory)
