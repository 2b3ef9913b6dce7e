"""verl's own functions, run from its wheel without the package and its dependencies."""

import __future__

import ast
import importlib.util
import sys
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from rlpack.actor.forward import unwrap
from rlpack.actor.parallel import Parallel, join
from rlpack.ops.patching import replaced

FOLDER = Path(__file__).parents[1] / ".peers"


def verl_file(path, method=None, **names):
    """Execute a file, or one method of it. `names` stand in for what it imports from verl."""
    if not (FOLDER / "verl").is_dir():
        raise SystemExit("verl is missing: run `make peers`")
    file = FOLDER / "verl" / path
    body = ast.parse(file.read_text()).body
    if method:
        body = [
            node for top in body for node in ast.walk(top) if getattr(node, "name", None) == method
        ]
    body = [
        n
        for n in body
        if not (isinstance(n, ast.ImportFrom) and (n.level or n.module.startswith("verl")))
    ]
    module = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location(file.stem, file)
    )
    vars(module).update(torch=torch, **names)
    exec(
        compile(ast.Module(body, []), file, "exec", __future__.annotations.compiler_flag),
        vars(module),
    )
    return module


def packer():
    join(Parallel())
    return verl_file("models/mcore/util.py", is_npu_available=False)


def planner():
    """(jagged ids, max_tokens) -> lists of sample indices."""
    balancing = verl_file(
        "utils/seqlen_balancing.py", tu=SimpleNamespace(index_select_tensor_dict=lambda *_: None)
    )
    return balancing, lambda ids, max_tokens: balancing.rearrange_micro_batches(
        {"input_ids": ids}, max_tokens
    )[1]


def logits_processor(entropy=True):
    """What verl's Megatron engine does with full logits."""
    functions = vars(verl_file("utils/megatron/tensor_parallel.py"))
    names = {
        name: functions[name]
        for name in ("vocab_parallel_entropy", "vocab_parallel_log_probs_from_logits")
    }
    engine = verl_file(
        "workers/engine/megatron/transformer_impl.py", "_lm_head_logits_processor", **names
    )
    settings = SimpleNamespace(
        engine_config=SimpleNamespace(entropy_from_logits_with_chunking=False)
    )
    return partial(
        engine._lm_head_logits_processor,
        settings,
        calculate_entropy=entropy,
        calculate_sum_pi_squared=False,
        distillation_use_topk=False,
        distillation_only=False,
        score_centering=False,
        logits_processor_func=None,
        batch=None,
        data_format=None,
    )


def forward():
    """(Megatron model, jagged ids, entropy) -> log-probs, where entry t is for token t + 1."""
    names = {
        name: value
        for name, value in vars(packer()).items()
        if not name.startswith("__") and name != "torch"
    }
    module = verl_file("models/mcore/model_forward.py", unwrap_model=unwrap, **names)
    processors = {entropy: logits_processor(entropy) for entropy in (False, True)}

    def run(model, ids, entropy):
        ones = torch.ones_like(ids.values(), dtype=torch.float)
        temperature = torch.nested.nested_tensor_from_jagged(ones, ids.offsets())
        arguments = {"label": ids, "temperature": temperature}
        outputs = module.gptmodel_forward_model_engine(
            model, ids, {}, processors[entropy], arguments
        )
        return outputs["log_probs"]

    return run


def fused_forward():
    """The same, with verl's fused head in place of full logits. It always computes entropy."""
    head = _fused_head()
    util = packer()

    def run(model, ids, entropy):
        gpt = unwrap(model)
        packed, params, _ = util.preprocess_thd_engine(ids)
        labels, *_ = util.preprocess_thd_engine(ids, need_roll=True)
        with replaced(gpt, "post_process", False):
            hidden = gpt(packed, None, None, packed_seq_params=params)
        log_probs, _ = head(hidden[:, 0], gpt.shared_embedding_or_output_weight(), labels[0])
        return util.postprocess_thd_engine(log_probs[None], params, ids, len(ids))

    return run


def _fused_head():
    """verl's Triton kernel on a GPU. On a CPU its chunked head, the only one that runs there."""
    if not torch.cuda.is_available():
        return verl_file("utils/experimental/torch_functional.py").FusedLinearForPPO()

    for name in "verl", "verl.plugin", "verl.utils", "verl.utils.kernel":
        # Empty packages, so that only the kernels load.
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(FOLDER.joinpath(*name.split(".")))]
    sys.modules["verl.utils.device"] = SimpleNamespace(
        get_device_capability=torch.cuda.get_device_capability,
        get_device_name=lambda: "cuda",
        get_torch_device=lambda: torch.cuda,
        is_cuda_available=True,
    )
    platform = SimpleNamespace(nvtx_range=torch.cuda.nvtx.range)
    sys.modules["verl.plugin.platform"] = SimpleNamespace(get_platform=lambda: platform)
    return importlib.import_module("verl.utils.kernel.linear_cross_entropy").linear_cross_entropy
