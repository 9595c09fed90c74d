/* A stand-in for CUDA, on which the real TensorFlow and JAX make a device, compile and launch.
 *
 * The card's memory is the host's, and copies are real. Kernels do nothing, so no number that comes back means
 * anything. A function that these files leave out succeeds and does nothing.
 *
 * PRETEND_CAPABILITIES   one number for each card, as for the pretend NVML: 75 is a T4, and 90 an H100
 * PRETEND_CUDA_HANGS     if set, the driver never finishes starting
 */
#pragma once
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

#define CARD_MEMORY ((size_t)16 << 30)
#define CUDA_12_9 12090

/* What the tests read. */
typedef struct { long launches, copies, waits, bytes_in_use, most_bytes; } Tally;
extern Tally pretend_tally;
#define COUNT(what) __atomic_fetch_add(&pretend_tally.what, 1, __ATOMIC_RELAXED)

int visible_card(void); /* -1 if there is none */
int card_capability(int card);
int card_attribute(CUdevice_attribute attribute);
CUcontext the_context(void);
void *new_handle(void);
