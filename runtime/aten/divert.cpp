#include "aten/divert.hpp"

#include <c10/util/Exception.h>

#include <link.h>
#include <span>
#include <sys/mman.h>
#include <unistd.h>

namespace {

uintptr_t page_of(uintptr_t address) {
    return address - address % static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
}

// The loader protects the whole pages of this segment once it has relocated them.
int protects(dl_phdr_info *library, size_t, void *slot) {
    const uintptr_t page = page_of(reinterpret_cast<uintptr_t>(slot));
    for (const auto &segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
        const uintptr_t start = library->dlpi_addr + segment.p_vaddr;
        if (segment.p_type == PT_GNU_RELRO && page_of(start) <= page &&
            page < page_of(start + segment.p_memsz))
            return 1;
    }
    return 0;
}

void protect(void **slot, int access) {
    const auto address = reinterpret_cast<uintptr_t>(slot);
    char *page = reinterpret_cast<char *>(slot) - (address - page_of(address));
    TORCH_CHECK(mprotect(page, 1, access) == 0,
                "Batchlift cannot attach itself to libtorch, since this process may not call "
                "mprotect on libtorch's data");
}

} // namespace

void shim::overwrite(void **slot, void *value) {
    const bool read_only = dl_iterate_phdr(protects, static_cast<void *>(slot)) != 0;
    if (read_only)
        protect(slot, PROT_READ | PROT_WRITE);
    __atomic_store_n(slot, value, __ATOMIC_RELEASE);
    if (read_only)
        protect(slot, PROT_READ);
}
