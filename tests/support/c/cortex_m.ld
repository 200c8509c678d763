/* All in the memory that the MPS2 and MPS3 boards have at address 0. */
ENTRY(reset)
SECTIONS {
    .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) }
    .bss : { *(.data*) *(.bss*) }
    /DISCARD/ : { *(.ARM.exidx*) }
}
