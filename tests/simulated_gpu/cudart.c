/* CUDA's runtime on the host's memory. A file named for a function holds the status that the function fails with. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int last_status;

static int status_in(const char *path) {
  int status = 0;
  FILE *file = fopen(path, "r");
  if (file) {
    if (fscanf(file, "%d", &status) != 1) status = 0;
    fclose(file);
  }
  return status ? (last_status = status) : 0;
}

int cudaMalloc(void **place, size_t bytes) { *place = malloc(bytes); return status_in(FOLDER "/cudaMalloc"); }
int cudaFree(void *place) { free(place); return status_in(FOLDER "/cudaFree"); }
int cudaMemcpy(void *to, void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }
int cudaMemcpyAsync(void *to, void *from, size_t bytes) { return cudaMemcpy(to, from, bytes); }
int cudaStreamCreate(void **stream) { *stream = &last_status; return 0; }
int cudaStreamSynchronize(void) { return status_in(FOLDER "/cudaStreamSynchronize"); }
int cudaStreamDestroy(void) { return 0; }
int cudaDeviceSynchronize(void) { return 0; }
int cudaPeekAtLastError(void) { return last_status; }

int cudaEventCreate(struct timespec **event) { *event = malloc(sizeof **event); return 0; }
int cudaEventRecord(struct timespec *event) { return clock_gettime(CLOCK_MONOTONIC, event); }
int cudaEventSynchronize(void) { return 0; }
int cudaEventDestroy(void *event) { free(event); return 0; }
int cudaEventElapsedTime(float *ms, struct timespec *from, struct timespec *to) {
  *ms = (to->tv_sec - from->tv_sec) * 1e3 + (to->tv_nsec - from->tv_nsec) / 1e6;
  return 0;
}
