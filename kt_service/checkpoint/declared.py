"""Holds the flags that declare a format to what the files say. The files decide; the flags select nothing."""

from pathlib import Path

from kt_service.checkpoint.formats import Encoding
from kt_service.checkpoint.release import read_release
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings

FP8 = ("fp8_block", "fp8")
FORMATS_OF_METHOD = {  # KTransformers' names; those without a format are its own, or GGUF
    "BF16": ("bf16",),
    "FP8": FP8,
    "FP8_PERCHANNEL": ("fp8",),
    "RAWINT4": ("int4",),
    "MXFP4": ("mxfp4",),
    "NVFP4": ("nvfp4",),
    "AMXINT8": ("int8",),
    "MOE_INT8": ("int8",),
    **dict.fromkeys(("AMXINT4", "MOE_INT4", "GPTQ_INT4", "SYCL_GPTQ_INT4", "MXFP8", "LLAMAFILE"), ()),
}
FORMATS_OF_QUANTIZATION = {  # SGLang's names
    "fp8": FP8,
    "w8a8_fp8": FP8,
    "modelopt_fp8": FP8,
    "w8a8_int8": ("int8",),
    "mxfp4": ("mxfp4",),
    "modelopt_fp4": ("nvfp4",),
    "modelopt": (*FP8, "nvfp4"),
    "compressed-tensors": (*FP8, "int8", "int4", "mxfp4", "nvfp4"),
}


def check_declared_formats(settings: Settings, folder: Path, experts: Encoding) -> None:
    if settings.kt_method is not None:
        _check_method(settings.kt_method.upper(), experts)
    if (name := settings.quantization) is not None:
        release = read_release(folder)
        if not {release.format, release.expert_format} & set(FORMATS_OF_QUANTIZATION.get(name.lower(), ())):
            raise StartError(
                f"--quantization is {name}, but the model's config says {release.format}; drop the flag, "
                "and use --expert-format to quantise the experts while loading"
            )


def _check_method(method: str, experts: Encoding) -> None:
    if method not in FORMATS_OF_METHOD:
        raise StartError(f"--kt-method must be one of {', '.join(FORMATS_OF_METHOD)}, not {method!r}; or drop it")
    if experts.format not in FORMATS_OF_METHOD[method]:
        smaller = {"INT8": "int8", "INT4": "mxfp4"}.get(method[-4:]) if experts.format == "bf16" else None
        cure = f", and add --expert-format {smaller} to quantise them while loading" if smaller else ""
        raise StartError(f"--kt-method is {method}, but the experts are {experts}; drop the flag{cure}")
