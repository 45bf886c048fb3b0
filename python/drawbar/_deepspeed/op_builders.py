"""deepspeed.ops.op_builder, through which programs ask whether an operation is available."""

from drawbar._errors import refuse

# DeepSpeed compiles an optimizer's kernel on first use. Drawbar's are built already, and it has none of the others.
BUILDERS = {
    "AsyncIOBuilder": ("async_io", False),
    "CPUAdagradBuilder": ("cpu_adagrad", True),
    "CPUAdamBuilder": ("cpu_adam", True),
    "CPULionBuilder": ("cpu_lion", True),
    "FusedAdamBuilder": ("fused_adam", True),
    "FusedLambBuilder": ("fused_lamb", True),
    "FusedLionBuilder": ("fused_lion", True),
    "GDSBuilder": ("gds", False),
    "InferenceBuilder": ("transformer_inference", False),
    "TransformerBuilder": ("transformer", False),
}


class OpBuilder:
    NAME: str

    def is_compatible(self, verbose: bool = False) -> bool:
        return dict(BUILDERS.values())[self.NAME]

    def load(self, verbose: bool = False) -> None:
        if not self.is_compatible():
            refuse(f"operation {self.NAME}", "run this job without `drawbar as-deepspeed`")
