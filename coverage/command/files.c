#include "coverage/command/files.h"

#include "io/file.h"

#include <iconv.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char data_folder[2 * PATH_MAX];

void data_set_folder(const char *folder) {
    snprintf(data_folder, sizeof data_folder, "%s", folder);
}

const char *data_path(const char *name) {
    return bl_as_string(format_string("%s/%s", data_folder, name));
}

bl_value data_find(const char *argv0) {
    char program[PATH_MAX];
    if (!realpath("/proc/self/exe", program) && !realpath(argv0, program))
        return fail("cannot tell where %s is, so cannot find its samples", argv0);
    const char *folder = dirname(program);
    const char *const places[] = {BUILD_TREE_DATA, INSTALLED_DATA};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        snprintf(data_folder, sizeof data_folder, "%s/%s", folder, places[i]);
        if (access(data_path("samples"), R_OK) == 0)
            return BL_NONE;
    }
    return fail("cannot find the samples, which should be in %s", data_path("samples"));
}

static bl_value read_stream(FILE *file, const char *path, char **bytes, size_t *size) {
    struct stat status;
    bool sized = fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode) &&
                 status.st_size > 0 && status.st_size < MAX_FILE_BYTES;
    size_t room = sized ? (size_t)status.st_size : MAX_FILE_BYTES;
    *bytes = scratch(room + 1, 1);
    if (!*bytes)
        return OUT_OF_MEMORY;
    *size = fread(*bytes, 1, room, file);
    if (ferror(file))
        return fail_on_file("read", path);
    if (*size == MAX_FILE_BYTES)
        return fail("%s is too large: the limit is %d MiB", path, MAX_FILE_BYTES >> 20);
    return BL_NONE;
}

bl_value file_read(const char *path, char **bytes, size_t *size) {
    if (strcmp(path, "-") == 0)
        return read_stream(stdin, "standard input", bytes, size);
    FILE *file = fopen(path, "rb");
    if (!file)
        return fail_on_file("read", path);
    bl_value result = read_stream(file, path, bytes, size);
    fclose(file);
    return result;
}

bl_value text_from_bytes(const char *bytes, size_t size, char **text) {
    size_t room = 2 * size;
    char *in = (char *)bytes, *out = *text = scratch(room + 1, 1);
    if (!out)
        return OUT_OF_MEMORY;
    /* UTF-16 opens with a byte order mark or with an ASCII character, which has one zero byte. */
    bool little = size >= 2 && (memcmp(in, "\xFF\xFE", 2) == 0 || (in[0] && !in[1]));
    bool big = size >= 2 && (memcmp(in, "\xFE\xFF", 2) == 0 || (!in[0] && in[1]));
    if (little || big) {
        iconv_t converter = iconv_open("UTF-8//IGNORE", little ? "UTF-16LE" : "UTF-16BE");
        if ((intptr_t)converter == -1)
            return fail("this system's iconv cannot read UTF-16; save the file as UTF-8");
        iconv(converter, &in, &size, &out, &room); /* leaves out what is no character */
        iconv_close(converter);
        size = (size_t)(out - *text);
    } else {
        memcpy(out, in, size);
    }
    return strlen(*text) < size ? fail("it is not text; save it as a text or CSV file") : BL_NONE;
}

bl_value file_read_json(const char *path, json_t **json) {
    char *bytes = NULL;
    size_t size = 0;
    TRY(file_read(path, &bytes, &size));
    size_t mark = size >= 3 && memcmp(bytes, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    json_error_t error;
    *json = json_loadb(bytes + mark, size - mark, JSON_REJECT_DUPLICATES, &error);
    return *json ? BL_NONE : fail("%s, line %d: not valid JSON: %s", path, error.line, error.text);
}

bl_value file_check_writable(const char *path) {
    struct stat status;
    bool exists = stat(path, &status) == 0;
    if (exists && S_ISDIR(status.st_mode))
        return fail("cannot write %s: it is a folder", path);
    if (exists && !S_ISREG(status.st_mode))
        return BL_NONE;
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    bool allowed = access(dirname(copy), W_OK) == 0 && (!exists || access(path, W_OK) == 0);
    return allowed ? BL_NONE : fail_on_file("write", path);
}
