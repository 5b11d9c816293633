"""Read from vLLM's configuration where the weights of the model, and of its draft model, come from."""

from vllm.config import LoadConfig, ModelConfig, VllmConfig

from kvpool.engine.weights.naming import WeightSource

_FURTHER_WEIGHTS = ("audio_model_id", "text_model_id")  # Ultravox's


def weight_sources(config: VllmConfig) -> list[WeightSource]:
    target, drafts = _source(config, config.model_config, config.load_config), config.speculative_config
    if drafts is None or drafts.draft_model_config is None:
        return [target]
    draft_load = drafts.draft_load_config or config.load_config
    draft = _source(config, drafts.draft_model_config, draft_load)
    same = (draft.place, draft.commit, draft_load) == (target.place, target.commit, config.load_config)
    return [target] if same else [target, draft]


def _source(config: VllmConfig, model: ModelConfig, load: LoadConfig) -> WeightSource:
    ranks = config.parallel_config
    shards = ranks.tensor_parallel_size, ranks.pipeline_parallel_size, ranks.data_parallel_size
    return WeightSource(
        place=str(model.model_weights or model.model),
        commit=None if model.model_weights else getattr(model.revision, "resolved", None),
        load_format=load.load_format,
        loader_options=load.model_loader_extra_config,
        ignore_patterns=load.ignore_patterns,
        random_inputs=(model.seed, shards, ranks.enable_expert_parallel),  # each rank draws its own shards
        further_weights=next((field for field in _FURTHER_WEIGHTS if getattr(model.hf_config, field, None)), None),
    )
