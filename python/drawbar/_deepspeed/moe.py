"""deepspeed.moe. The engine knows the experts by itself, so the groups that the helpers make are optional."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from drawbar._errors import refuse
from drawbar._parallel import layers

Group = dict[str, Any]


class MoE(layers.MoE):
    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        if enable_expert_tensor_parallelism:
            refuse("tensor parallelism within experts", "raise ep_size instead")
        super().__init__(
            *(hidden_size, expert, num_experts, ep_size, k),
            capacity_factor=capacity_factor,
            eval_capacity_factor=eval_capacity_factor,
            min_capacity=min_capacity,
            use_residual=use_residual,
            noisy_gate_policy=str(noisy_gate_policy),
            drop_tokens=drop_tokens,
            use_rts=use_rts,
            top2_2nd_expert_sampling=top2_2nd_expert_sampling,
        )
        self.num_experts, self.ep_size, self.num_local_experts = num_experts, ep_size, num_experts // ep_size
        self.expert_group_name = f"ep_size_{ep_size}"
        for parameter in self.get_submodule("experts").parameters():
            vars(parameter).update(allreduce=False, group_name=self.expert_group_name)


def has_moe_layers(m: nn.Module) -> tuple[bool, int]:
    first = next((module for module in m.modules() if isinstance(module, MoE)), None)
    return (True, first.num_experts) if first else (False, 0)


def is_moe_param(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def is_moe_param_group(param_group: Group) -> bool:
    return bool(param_group.get("moe"))


def split_params_into_shared_and_expert_params(params: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    given = list(params)
    return [p for p in given if not is_moe_param(p)], [p for p in given if is_moe_param(p)]


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: Group | Iterable[Group], max_group_size: float = torch.inf
) -> list[Group]:
    """Returns the groups without their experts, and then groups of the experts. Their size needs no limit."""
    shared_groups, expert_groups = [], []
    for group in [param_groups] if isinstance(param_groups, dict) else param_groups:
        shared, experts = split_params_into_shared_and_expert_params(group["params"])
        shared_groups.append(group | {"params": shared})
        for name in sorted({vars(p)["group_name"] for p in experts}):
            own = [p for p in experts if vars(p)["group_name"] == name]
            expert_groups.append(group | {"params": own, "name": name, "moe": True})
    return shared_groups + expert_groups


def configure_moe_param_groups(model_parameters: list[Any]) -> list[Group]:
    if not all(isinstance(one, dict) for one in model_parameters):
        model_parameters = [{"params": model_parameters, "name": "dense-params"}]
    if any(map(is_moe_param_group, model_parameters)):
        return model_parameters
    return split_params_into_different_moe_groups_for_optimizer(model_parameters)
