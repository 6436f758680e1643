#include "model/zip.h"

#ifdef HAS_LIBZIP

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zip.h>

/* What is read from a file may unpack to this many times its size, or to this many bytes. */
enum { MOST_EXPANSION = 100, ALWAYS_ALLOWED = 250000000 };

struct zip_reader {
    zip_t *file;
    uint64_t bytes_allowed;
};

static void discard(void *file) {
    zip_discard(file);
}

static bl_value open_descriptor(int descriptor, zip_reader *zip) {
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status) != 0)
        return fail("%s", strerror(errno));
    if (!S_ISREG(status.st_mode))
        return fail("it is not a regular file");
    zip->bytes_allowed = (uint64_t)status.st_size * MOST_EXPANSION;
    zip->bytes_allowed = zip->bytes_allowed < ALWAYS_ALLOWED ? ALWAYS_ALLOWED : zip->bytes_allowed;
    int code = 0;
    if ((zip->file = zip_fdopen(descriptor, 0, &code)))
        return BL_NONE;
    if (code == ZIP_ER_NOZIP)
        return fail("it is no zip file, as a saved model is, or it is truncated");
    zip_error_t error;
    zip_error_init_with_code(&error, code);
    bl_value failure = fail("the zip file is damaged: %s", zip_error_strerror(&error));
    zip_error_fini(&error);
    return failure;
}

bl_value zip_reader_open(const char *path, zip_reader **zip) {
    if (!(*zip = scratch(1, sizeof **zip)))
        return OUT_OF_MEMORY;
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bl_value outcome = open_descriptor(descriptor, *zip);
    if (!bl_failed(outcome))
        return object_new((*zip)->file, discard);
    if (descriptor >= 0)
        close(descriptor);
    return outcome;
}

const char *zip_entry_name(zip_reader *zip, size_t index) {
    return zip_get_name(zip->file, index, 0);
}

bl_value zip_entry_size(zip_reader *zip, const char *name) {
    zip_stat_t entry;
    if (zip_stat(zip->file, name, 0, &entry) != 0)
        return BL_NONE;
    if (entry.size > zip->bytes_allowed)
        return fail("it unpacks to more than %d times its size", MOST_EXPANSION);
    return bl_int((int64_t)entry.size);
}

bl_value zip_entry_read(zip_reader *zip, const char *name, void *bytes, size_t size) {
    zip_file_t *entry = zip_fopen(zip->file, name, 0);
    if (!entry)
        return fail("cannot read %.200s: %s", name, zip_strerror(zip->file));
    zip->bytes_allowed -= size;
    /* Only a read past the end checks the CRC. */
    bool is_whole =
        zip_fread(entry, bytes, size) == (zip_int64_t)size && zip_fread(entry, &(char){0}, 1) == 0;
    bl_value outcome = BL_NONE;
    if (!is_whole)
        outcome = fail("%.200s is damaged: %s", name,
                       zip_error_code_zip(zip_file_get_error(entry)) ? zip_file_strerror(entry)
                                                                     : "its size is wrong");
    zip_fclose(entry);
    return outcome;
}

#else

bl_value zip_reader_open(const char *path, zip_reader **zip) {
    (void)path, (void)zip;
    return fail("this Batchlift was built without libzip, which loading a model needs");
}

const char *zip_entry_name(zip_reader *zip, size_t index) {
    (void)zip, (void)index;
    return NULL;
}

bl_value zip_entry_size(zip_reader *zip, const char *name) {
    return zip_reader_open(name, &zip);
}

bl_value zip_entry_read(zip_reader *zip, const char *name, void *bytes, size_t size) {
    (void)bytes, (void)size;
    return zip_reader_open(name, &zip);
}

#endif
