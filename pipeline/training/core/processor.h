/* What differs between processors, other than the width of a vector.
 *
 * Adam's slots of dead units decay into denormal numbers, which are many times slower. XLA flushes them to zero too.
 */
#if defined(__x86_64__)
#include <cpuid.h>

#define FLUSH_DENORMALS 0x8040u
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((uint32_t)mode); }

static int has(uint32_t found, uint32_t wanted) { return (found & wanted) == wanted; }

/* The lanes of the widest build that both the processor and the operating system support. */
static int widest_lanes(void) {
    uint32_t eax, ebx, ecx, edx, saved_registers;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has(ecx, bit_OSXSAVE | bit_AVX | bit_FMA)) return 4;
    __asm__("xgetbv" : "=a"(saved_registers), "=d"(edx) : "c"(0));
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !has(ebx, bit_AVX2) || !has(saved_registers, 0x06)) return 4;
    return has(ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512VL) && has(saved_registers, 0xE6) ? 16 : 8;
}

#elif defined(__aarch64__)

#define FLUSH_DENORMALS (1u << 24)
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
static int widest_lanes(void) { return 4; }

static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

#else

#define FLUSH_DENORMALS 0u
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) { (void)mode; }
static int widest_lanes(void) { return 4; }

#endif
