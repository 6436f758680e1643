/* Files that appear whole or not at all. */
#ifndef IO_FILE_H
#define IO_FILE_H

#include "value/value.h"

#include <stdio.h>

/* Writes a file's content. Returning an error abandons the file. The stream's own failures need no
 * check, since write_file looks for them. */
typedef bl_value (*file_writer)(FILE *file, void *context);

/* Has `fill` write a temporary file beside `path`, and renames it to `path` once it is on the disk.
 * Returns none, or an error with `path` left as it was. A file that is replaced keeps its
 * permissions, and a symbolic link to one is followed. A device or a pipe is written directly. */
bl_value write_file(const char *path, file_writer fill, void *context);

/* The same, for content that is already in memory. */
bl_value write_file_bytes(const char *path, const void *bytes, size_t size);

/* For a file_writer: a tensor's row-major elements. Returns none or an error. */
bl_value write_elements(FILE *stream, bl_value tensor);

/* "cannot <action> <path>: <the reason in errno>". */
bl_value fail_on_file(const char *action, const char *path);

#endif
