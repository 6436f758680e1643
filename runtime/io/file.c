#ifndef _XOPEN_SOURCE
#define _XOPEN_SOURCE 700
#endif

#include "io/file.h"

#include "value/tensor.h"

#include <batchlift/ops.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bl_value fail_on_file(const char *action, const char *path) {
    return fail("cannot %s %s: %s", action, path, strerror(errno));
}

/* Creates a file in the folder of `target`, since a rename is atomic only within a file system.
 * mkstemp would ignore the umask. */
static int create_beside(const char *target, char name[PATH_MAX]) {
    static atomic_uint serial;
    const char *slash = strrchr(target, '/');
    int folder_length = slash ? (int)(slash + 1 - target) : 0;
    int descriptor;
    do {
        if (snprintf(name, PATH_MAX, "%.*s.batchlift-%ld-%u", folder_length, target, (long)getpid(),
                     atomic_fetch_add(&serial, 1)) >= PATH_MAX) {
            errno = ENAMETOOLONG;
            return -1;
        }
        descriptor = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    } while (descriptor < 0 && errno == EEXIST);
    return descriptor;
}

/* Closes `descriptor` in every case. */
static bl_value fill_and_close(int descriptor, const char *path, bool sync, file_writer fill,
                               void *context) {
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "wb");
    if (!file) {
        bl_value error = fail_on_file("write", path);
        if (descriptor >= 0)
            close(descriptor);
        return error;
    }
    bl_value result = fill(file, context);
    if (!bl_failed(result) && (fflush(file) != 0 || ferror(file) || (sync && fsync(descriptor))))
        result = fail_on_file("write", path);
    if (fclose(file) != 0 && !bl_failed(result))
        result = fail_on_file("write", path);
    return bl_failed(result) ? result : BL_NONE;
}

bl_value write_file(const char *path, file_writer fill, void *context) {
    if (!path || !*path)
        return fail("cannot write a file without a path");
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return fill_and_close(open(path, O_WRONLY | O_CLOEXEC), path, false, fill, context);

    char resolved[PATH_MAX], temporary[PATH_MAX];
    const char *target = exists && realpath(path, resolved) ? resolved : path;
    int descriptor = create_beside(target, temporary);
    if (descriptor < 0)
        return fail_on_file("write", path);
    if (exists)
        (void)fchmod(descriptor, old.st_mode & 0777); /* some file systems have no permissions */
    bl_value result = fill_and_close(descriptor, path, true, fill, context);
    if (!bl_failed(result) && rename(temporary, target) != 0)
        result = fail_on_file("write", path);
    if (bl_failed(result))
        unlink(temporary);
    return result;
}

typedef struct span {
    const void *bytes;
    size_t size;
} span;

static bl_value write_span(FILE *file, void *context) {
    const span *content = context;
    if (content->size > 0)
        fwrite(content->bytes, 1, content->size, file);
    return BL_NONE;
}

bl_value write_file_bytes(const char *path, const void *bytes, size_t size) {
    return write_file(path, write_span, &(span){bytes, size});
}

bl_value write_elements(FILE *stream, bl_value tensor) {
    size_t count = (size_t)bl_numel(tensor), width = dtype_size(tensor);
    void *bytes = memory_new(count + 1, width);
    if (!bytes)
        return OUT_OF_MEMORY;
    bl_scope scope = bl_enter();
    if (is_floating(tensor) && width == 1) /* not every libtorch can copy each of these */
        tensor = bl_view_dtype(tensor, BL_UINT8);
    bl_value result = bl_leave(scope, bl_read(tensor, bl_dtype_of(tensor), bytes, count));
    if (!bl_failed(result))
        fwrite(bytes, width, count, stream);
    memory_free(bytes);
    return result;
}
