"""Every instruction set, as far as this machine can run it."""

from recurra.backends.cpu import hardware

_RUNNABLE = hardware.runnable()
# A level that the host lacks keeps its lanes and tiles, and gets the host's instructions.
LEVELS = {
    name: hardware.Hardware(isa, (isa if isa in _RUNNABLE else _RUNNABLE[0]).target())
    for name, isa in hardware.ISAS.items()
    if isa in _RUNNABLE or isa.byte_dot not in ("vnni", "sdot")
}
# Arm's loops for 16-bit weights serve only those that outgrow the cache.
LEVELS["neon-packed"] = LEVELS["neon"]._replace(
    isa=LEVELS["neon"].isa._replace(unpacks_16_bits=False)
)
_WIDEST = LEVELS["avx512"]
LEVELS["avx512-halves"] = _WIDEST._replace(isa=_WIDEST.isa._replace(two_halves=True))


def _real_or_twin(isa):
    real = isa in hardware.supported() and hardware.permitted(isa)
    return hardware.Hardware(isa, (isa if real else _RUNNABLE[0]).target())


# The levels with bfloat16 products: on their own instructions if the host has them, else on twins.
MATRIX_LEVELS = {n: _real_or_twin(isa) for n, isa in hardware.ISAS.items() if isa.bfloat16_dot}
_AMX = MATRIX_LEVELS["amx"]
MATRIX_LEVELS["amx-six"] = _AMX._replace(isa=_AMX.isa._replace(splits_float32=True))
