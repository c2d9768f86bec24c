/* Hooks stdio, whose own reads and writes never pass through the public functions. The records are of
 * the program's calls: the bytes that it took from the stream, not those that the stream buffered. */
#include <stdarg.h>

#include "tracer.h"

static void streamed(struct traced *call, FILE *stream, int64_t size, int64_t bytes) {
    end(call, bytes == 0 && ferror_unlocked(stream) ? -1 : bytes);
    off_t after = ftello(stream);
    call->record.size = size;
    call->record.offset = after >= bytes ? after - bytes : -1;
    finish(call);
}

#define STREAM(type, name, failure, kind, size, bytes, parameters, arguments)                          \
    HOOK(type, name, parameters) {                                                                     \
        struct traced call;                                                                            \
        if (!begin_on(&call, kind, descriptor_of(stream))) return CALL_NEXT(name, failure, arguments); \
        type result = CALL_NEXT(name, failure, arguments);                                             \
        streamed(&call, stream, size, bytes);                                                          \
        return result;                                                                                 \
    }

#define ITEMS(name, kind)                                                                                           \
    STREAM(size_t, name, 0, kind, each *count, each *result, (void *data, size_t each, size_t count, FILE *stream), \
           (data, each, count, stream))
#define ITEMS_CHECKED(name)                                        \
    STREAM(size_t, name, 0, CALL_FREAD, each *count, each *result, \
           (void *data, size_t room, size_t each, size_t count, FILE *stream), (data, room, each, count, stream))
#define LINE(name)                                                                                                  \
    STREAM(char *, name, NULL, CALL_FREAD, size, result ? strlen(result) : 0, (char *line, int size, FILE *stream), \
           (line, size, stream))
#define LINE_CHECKED(name)                                                    \
    STREAM(char *, name, NULL, CALL_FREAD, size, result ? strlen(result) : 0, \
           (char *line, size_t room, int size, FILE *stream), (line, room, size, stream))
#define TAKEN (result > 0 ? result : 0)
#define DELIMITED(name)                                                                                      \
    STREAM(ssize_t, name, -1, CALL_FREAD, TAKEN, TAKEN, (char **line, size_t *room, int last, FILE *stream), \
           (line, room, last, stream))
#define CHARACTER(name) STREAM(int, name, EOF, CALL_FREAD, 1, result != EOF, (FILE * stream), (stream))

ITEMS(fread, CALL_FREAD)
ITEMS(fread_unlocked, CALL_FREAD)
ITEMS_CHECKED(__fread_chk)
ITEMS_CHECKED(__fread_unlocked_chk)
LINE(fgets)
LINE(fgets_unlocked)
LINE_CHECKED(__fgets_chk)
LINE_CHECKED(__fgets_unlocked_chk)
DELIMITED(getdelim)
DELIMITED(__getdelim)
STREAM(ssize_t, getline, -1, CALL_FREAD, TAKEN, TAKEN, (char **line, size_t *room, FILE *stream), (line, room, stream))
CHARACTER(fgetc)
CHARACTER(fgetc_unlocked)
CHARACTER(getc)
CHARACTER(getc_unlocked)
CHARACTER(_IO_getc)
ITEMS(fwrite, CALL_FWRITE)
ITEMS(fwrite_unlocked, CALL_FWRITE)

static off_t position(FILE *stream) {
    int error = errno;
    off_t at = ftello(stream);
    errno = error;
    return at;
}

/* scanf counts fields, so the stream's position has to tell the bytes. */
#define SCAN(name, list_name)                                                   \
    HOOK(int, list_name, (FILE * stream, const char *format, va_list fields)) { \
        struct traced call;                                                     \
        if (!begin_on(&call, CALL_FREAD, descriptor_of(stream)))                \
            return CALL_NEXT(list_name, EOF, (stream, format, fields));         \
        off_t before = position(stream);                                        \
        int result = CALL_NEXT(list_name, EOF, (stream, format, fields));       \
        off_t bytes = position(stream) - before;                                \
        streamed(&call, stream, bytes, bytes);                                  \
        return result;                                                          \
    }                                                                           \
    HOOK(int, name, (FILE * stream, const char *format, ...)) {                 \
        va_list fields;                                                         \
        va_start(fields, format);                                               \
        int result = hook_##list_name(stream, format, fields);                  \
        va_end(fields);                                                         \
        return result;                                                          \
    }

SCAN(fscanf, vfscanf)
SCAN(__isoc99_fscanf, __isoc99_vfscanf)
SCAN(__isoc23_fscanf, __isoc23_vfscanf)
