"""Answers of macOS's `sysctl`, written from Apple's names for them. No Mac has been asked."""


def _level(number, name, cores, l2_mib, sharing):
    values = {"physicalcpu": cores, "logicalcpu": cores, "l2cachesize": l2_mib << 20}
    values |= {"name": name, "cpusperl2": sharing}
    return {f"hw.perflevel{number}.{key}": value for key, value in values.items()}


APPLE_M2 = {
    "machdep.cpu.brand_string": "Apple M2",
    "hw.nperflevels": 2,
    "hw.logicalcpu": 8,
    "hw.l2cachesize": 4 << 20,  # the efficiency cores'
    "hw.optional.arm.FEAT_DotProd": 1,
    **_level(0, "Performance", 4, 16, 4),
    **_level(1, "Efficiency", 4, 4, 4),
}
TWO_CLUSTERS = APPLE_M2 | _level(0, "Performance", 6, 12, 3)
TWO_FAST_KINDS = APPLE_M2 | _level(0, "Super", 6, 16, 6) | _level(1, "Performance", 12, 8, 6)
OLD_INTEL = {"hw.logicalcpu": 12, "hw.physicalcpu": 6, "hw.l2cachesize": 256 << 10}


def reader(table):
    def read(name):
        value = table.get(name, b"")
        if isinstance(value, int):
            return value.to_bytes(8 if "size" in name else 4, "little")
        return value and value.encode() + b"\0"

    return read
