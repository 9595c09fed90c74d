/* A stand-in for NVIDIA's management library, enough for dask-cuda to start workers on cards that are not there.
 *
 * PRETEND_GPU_USED_MIB   one number for each 16 GiB card: how much of it others have taken
 * PRETEND_CAPABILITIES   one number for each card: 75 for compute capability 7.5
 * PRETEND_DRIVER_DEAD    if set, the driver fails as it does after an upgrade without a reboot
 * PRETEND_QUIRK          one way in which real drivers are reported to misbehave: see the calls of `has_quirk`
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef enum {
    SUCCESS = 0, BAD_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NO_SUCH_CARD = 6, CARD_IS_LOST = 15,
    VERSION_MISMATCH = 18, UNKNOWN = 999,
} Status;
typedef unsigned long long Bytes;
typedef struct { unsigned index; char uuid[48]; Bytes used; int capability; } Card;
typedef struct { Bytes total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Utilisation;

static const Bytes CARD_MEMORY = 16ULL * 1024 * 1024 * 1024;
static Card cards[16];
static Card mig_slice = {.uuid = "MIG-slice-of-card-0"};
static unsigned card_count;

static int has_quirk(const char *name) {
    const char *quirk = getenv("PRETEND_QUIRK");
    return quirk && strcmp(quirk, name) == 0;
}

__attribute__((constructor)) static void install_cards(void) {
    char *rest = getenv("PRETEND_GPU_USED_MIB"), *capabilities = getenv("PRETEND_CAPABILITIES");
    while (rest && *rest && card_count < sizeof cards / sizeof *cards) {
        Card *card = &cards[card_count];
        card->index = card_count++;
        card->used = strtoull(rest, &rest, 10) * 1024 * 1024;
        card->capability = strtol(capabilities, &capabilities, 10);
        snprintf(card->uuid, sizeof card->uuid, "GPU-%08x-feed-face-cafe-0123456789ab", 0xabc0 + card->index);
    }
}

static Status write_text(char *out, unsigned size, const char *text) {
    snprintf(out, size, "%s", text);
    return SUCCESS;
}

Status nvmlInit_v2(void) {
    if (has_quirk("crashes")) abort();
    if (has_quirk("hangs")) pause();
    return getenv("PRETEND_DRIVER_DEAD") ? VERSION_MISMATCH : SUCCESS;
}

Status nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
Status nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(Status status) { return "pretend failure"; }
Status nvmlSystemGetDriverVersion(char *out, unsigned size) { return write_text(out, size, "575.57.08"); }

Status nvmlDeviceGetCount_v2(unsigned *out) {
    *out = card_count;
    return SUCCESS;
}

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **out) {
    *out = index < card_count ? cards + index : NULL;
    return *out ? SUCCESS : BAD_ARGUMENT;
}

Status nvmlDeviceGetHandleByUUID(const char *uuid, Card **out) {
    *out = &mig_slice;
    if (has_quirk("mig") && strcmp(mig_slice.uuid, uuid) == 0) return SUCCESS;
    for (*out = cards; *out < cards + card_count; ++*out)
        if (strcmp((*out)->uuid, uuid) == 0) return SUCCESS;
    return NO_SUCH_CARD;
}

Status nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Card *slice, Card **out) { return nvmlDeviceGetHandleByIndex_v2(0, out); }

Status nvmlDeviceGetName(Card *card, char *out, unsigned size) {
    snprintf(out, size, has_quirk("garbled name") ? "\xff\xfe" : "Pretend sm_%d", card->capability);
    return SUCCESS;
}

Status nvmlDeviceGetCudaComputeCapability(Card *card, int *major, int *minor) {
    *major = card->capability / 10;
    *minor = card->capability % 10;
    return card == &mig_slice ? BAD_ARGUMENT : SUCCESS;
}

Status nvmlDeviceGetUUID(Card *card, char *out, unsigned size) { return write_text(out, size, card->uuid); }

Status nvmlDeviceGetIndex(Card *card, unsigned *out) {
    *out = card->index;
    return SUCCESS;
}

Status nvmlDeviceGetMemoryInfo(Card *card, Memory *out) {
    if (has_quirk("unified memory")) return NOT_SUPPORTED;
    if (has_quirk("mig") && card != &mig_slice) return NO_PERMISSION;
    if (has_quirk("lost card") && card == cards) return CARD_IS_LOST;
    *out = (Memory){.total = CARD_MEMORY, .free = CARD_MEMORY - card->used, .used = card->used};
    return SUCCESS;
}

/* Each card is as busy as ten times its number plus ten, so that a test can tell whose reading it got. */
Status nvmlDeviceGetUtilizationRates(Card *card, Utilisation *out) {
    if (has_quirk("no utilisation")) return UNKNOWN;
    if (has_quirk("mig")) return NOT_SUPPORTED;
    *out = (Utilisation){.gpu = 10 * (card->index + 1)};
    return SUCCESS;
}

Status nvmlDeviceGetCpuAffinity(Card *card, unsigned words, unsigned long *cores) {
    while (words--) cores[words] = ~0UL;
    return SUCCESS;
}

Status nvmlDeviceGetMigMode(Card *card, unsigned *current, unsigned *pending) { return NOT_SUPPORTED; }

static Status answer_zero(Card *card, unsigned *out) {
    *out = 0;
    return SUCCESS;
}

Status nvmlDeviceIsMigDeviceHandle(Card *card, unsigned *out) {
    *out = card == &mig_slice;
    return SUCCESS;
}

Status nvmlDeviceGetComputeRunningProcesses_v2(Card *card, unsigned *out, void *list) { return answer_zero(card, out); }
Status nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *out, void *list) { return answer_zero(card, out); }
