"""The architectures of the sweep: a class of transformers with its settings, or a name of timm's."""

_STAGES = {"hidden_sizes": [8, 12, 16, 20], "depths": [1, 1, 1, 1]}
_SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4, "patch_size": 2}
_RESNET = {"model_type": "resnet", "embedding_size": 8, **_STAGES, "layer_type": "basic"}
_DETR = {"backbone_config": _RESNET | {"out_features": ["stage4"]}, "num_queries": 5, "d_model": 32}
_WAVE = {"conv_dim": [8, 8, 8], "conv_stride": [5, 4, 4], "conv_kernel": [10, 8, 4]}
_WAVE |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
_LAYER_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
_LABELS = {"num_labels": 3}

TEXT = {
    "BertForMaskedLM": {},
    "BertForMultipleChoice": {},
    "BertForNextSentencePrediction": {},
    "RobertaForSequenceClassification": _LABELS,
    "RobertaPreLayerNormModel": {},
    "DistilBertForQuestionAnswering": {},
    "AlbertForTokenClassification": _LABELS,
    "ElectraForPreTraining": {},
    "CamembertModel": {},
    "XLMRobertaForTokenClassification": _LABELS,
    "XLMRobertaXLModel": {},
    "MPNetModel": {},
    "DebertaForSequenceClassification": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    "DebertaV2ForTokenClassification": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["c2p", "p2c"],
    },
    "ModernBertForMaskedLM": {"local_attention": 8},
    "MobileBertForSequenceClassification": {"intra_bottleneck_size": 16, "true_hidden_size": 16},
    "SqueezeBertModel": {},
    "ConvBertForTokenClassification": {},
    "RoFormerForQuestionAnswering": {},
    "ErnieForSequenceClassification": {},
    "Data2VecTextModel": {},
    "MegatronBertModel": {},
    "RemBertModel": {},
    "EsmForMaskedLM": {"position_embedding_type": "rotary", "mask_token_id": 4},
    "XLMForSequenceClassification": {},
    "FlaubertModel": {},
    "NystromformerModel": {},
    "FNetModel": {},
    "LayoutLMForTokenClassification": {},
    "LongformerForSequenceClassification": {"attention_window": 8},
    "BigBirdModel": {"block_size": 4, "num_random_blocks": 1},
    "T5EncoderModel": {"relative_attention_max_distance": 24, "relative_attention_num_buckets": 8, "num_heads": 2},
    "BartForSequenceClassification": _LABELS,
    "GPT2ForSequenceClassification": _LABELS,
    "MistralModel": {"sliding_window": 6},
    "Qwen3ForTokenClassification": {},
}
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 32}
_WINDOW = {"sliding_window": 6}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "GPT2LMHeadModel": {},
    "GPTNeoForCausalLM": {"attention_types": [[["global", "local"], 1]], "window_size": 6, "num_heads": 2},
    "GPTJForCausalLM": {"rotary_dim": 4},
    "GPTNeoXForCausalLM": {},
    "GPTBigCodeForCausalLM": {},
    "OPTForCausalLM": {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "BloomForCausalLM": {},
    "MptForCausalLM": {"max_seq_len": 80},
    "FalconForCausalLM": {},
    "CodeGenForCausalLM": {"rotary_dim": 4, "n_head": 4},
    "XGLMForCausalLM": {"attention_heads": 2, "ffn_dim": 24},
    "BioGptForCausalLM": {},
    "BartForCausalLM": {},
    "LlamaForCausalLM": _GROUPED,
    "MistralForCausalLM": _GROUPED | _WINDOW,
    "MixtralForCausalLM": {"num_local_experts": 4},
    "Qwen2ForCausalLM": _GROUPED | _ALTERNATING | {"use_sliding_window": True},
    "Qwen3ForCausalLM": _GROUPED,
    "GemmaForCausalLM": {"num_key_value_heads": 1},
    "Gemma2ForCausalLM": _ALTERNATING,
    "Gemma3ForCausalLM": _ALTERNATING,
    "PhiForCausalLM": {},
    "Phi3ForCausalLM": _WINDOW,
    "StableLmForCausalLM": {},
    "Starcoder2ForCausalLM": _WINDOW,
    "Olmo2ForCausalLM": {},
    "GraniteForCausalLM": {},
    "CohereForCausalLM": {},
    "SmolLM3ForCausalLM": {},
    "MambaForCausalLM": {},
    "RwkvForCausalLM": {"attention_hidden_size": 16},
    "Lfm2ForCausalLM": {"layer_types": ["conv", "full_attention"]},
}
PICTURES = {
    "ViTForImageClassification": {},
    "DeiTForImageClassificationWithTeacher": {},
    "BeitForImageClassification": {"use_relative_position_bias": True},
    "Data2VecVisionModel": {},
    "Dinov2Model": {},
    "Dinov2WithRegistersForImageClassification": {},
    "DINOv3ViTModel": {},
    "IJepaModel": {},
    "SwinForImageClassification": _SWIN,
    "Swinv2ForImageClassification": _SWIN,
    "FocalNetForImageClassification": {"embed_dim": 8, **_STAGES},
    "ResNetForImageClassification": _STAGES,
    "ResNetBackbone": _STAGES | {"out_features": ["stage2", "stage4"]},
    "RegNetForImageClassification": _STAGES | {"groups_width": 4},
    "ConvNextForImageClassification": _STAGES,
    "ConvNextV2Backbone": _STAGES,
    "MobileNetV1ForImageClassification": {"depth_multiplier": 0.25},
    "MobileNetV2ForImageClassification": {"depth_multiplier": 0.25},
    "MobileViTForImageClassification": {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "image_size": 64},
    "PoolFormerForImageClassification": _STAGES,
    "CvtForImageClassification": {"embed_dim": [8, 12, 18], "depth": [1, 2, 3], "num_heads": [1, 2, 2]},
    "PvtV2ForImageClassification": _STAGES | {"num_attention_heads": [1, 2, 2, 2], "image_size": 64},
    "SegformerForSemanticSegmentation": _STAGES
    | {"num_attention_heads": [1, 2, 2, 2], "decoder_hidden_size": 8, "image_size": 64},
    "GLPNForDepthEstimation": _STAGES | {"num_attention_heads": [1, 2, 2, 2], "decoder_hidden_size": 8},
    "DetrForObjectDetection": _DETR,
    "TableTransformerForObjectDetection": _DETR,
    "ConditionalDetrForObjectDetection": _DETR,
    "DeformableDetrForObjectDetection": _DETR | {"num_feature_levels": 2},
    "YolosForObjectDetection": {"image_size": [32, 48], "num_detection_tokens": 4},
}
SOUND = {
    "Wav2Vec2ForCTC": _WAVE,
    "Wav2Vec2ForSequenceClassification": _WAVE | _LAYER_NORM,
    "HubertModel": _WAVE,
    "WavLMForAudioFrameClassification": _WAVE | _LAYER_NORM,
    "UniSpeechSatForXVector": _WAVE | {"tdnn_dim": [8, 8], "tdnn_kernel": [3, 1], "tdnn_dilation": [2, 1]},
    "Data2VecAudioForCTC": _WAVE,
    "SEWForCTC": _WAVE,
    "Wav2Vec2ConformerModel": _WAVE,
    "Wav2Vec2BertModel": {"output_hidden_size": 16},
    "WhisperForAudioClassification": {"max_source_positions": 50},
    "ASTForAudioClassification": {"max_length": 64, "num_mel_bins": 32},
}
TOWERS = {
    "CLIPModel": {},
    "CLIPTextModelWithProjection": {},
    "CLIPVisionModelWithProjection": {},
    "SiglipModel": {"text_config": {"projection_size": 16}},
    "ChineseCLIPModel": {},
    "OwlViTForObjectDetection": {},
}
GENERATORS = {"T5ForConditionalGeneration": {"num_heads": 2}, "MarianMTModel": {"decoder_start_token_id": 0}}
TRANSFORMERS = TEXT | DECODERS | PICTURES | SOUND | TOWERS | GENERATORS
TIMM = ("test_resnet", "test_efficientnet", "test_vit", "test_convnext", "test_byobnet", "test_nfnet")
