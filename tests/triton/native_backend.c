// Hands Triton's calls to native_backend.py. Triton's own Python backend cannot update implicit state.
#include <stdint.h>
#include <stdio.h>

void Py_Initialize(void);
int PyRun_SimpleString(const char *code);
void *PyEval_SaveThread(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);

void *TRITONBACKEND_Initialize(void *backend) {
    Py_Initialize();
    PyRun_SimpleString("import native_backend");
    PyEval_SaveThread();
    return NULL;
}

void *TRITONBACKEND_ModelInstanceExecute(void *instance, void **requests, uint32_t count) {
    char call[128];
    snprintf(call, sizeof call, "native_backend.execute(%p, %p, %u)", instance, (void *)requests, count);
    int state = PyGILState_Ensure();
    PyRun_SimpleString(call);
    PyGILState_Release(state);
    return NULL;
}
