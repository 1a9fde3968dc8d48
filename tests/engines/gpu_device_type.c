/* Preloaded, it presents an OpenCL CPU device as a GPU, the only type that OpenVINO's GPU plugin accepts. */
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

enum { DEVICE_TYPE = 0x1000, DEVICE_TYPE_GPU = 4, PROFILING_INFO_NOT_AVAILABLE = -7 };
typedef int (*GetInfo)(void *, unsigned, size_t, void *, size_t *);

static void *find_function(const char *name) { return dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), name); }

int clGetDeviceInfo(void *device, unsigned parameter, size_t size, void *value, size_t *result_size) {
    int status = ((GetInfo)find_function("clGetDeviceInfo"))(device, parameter, size, value, result_size);
    if (parameter == DEVICE_TYPE && value) *(uint64_t *)value = DEVICE_TYPE_GPU;
    return status;
}

int clGetDeviceIDs(void *platform, uint64_t type, unsigned capacity, void *devices, unsigned *count) {
    int (*get_ids)(void *, uint64_t, unsigned, void *, unsigned *) = find_function("clGetDeviceIDs");
    return get_ids(platform, UINT32_MAX, capacity, devices, count);
}

/* The plugin also asks for the times of events that have none in PoCL. */
int clGetEventProfilingInfo(void *event, unsigned parameter, size_t size, void *value, size_t *result_size) {
    int status = ((GetInfo)find_function("clGetEventProfilingInfo"))(event, parameter, size, value, result_size);
    if (status != PROFILING_INFO_NOT_AVAILABLE || !value) return status;
    *(uint64_t *)value = 0;
    return 0;
}
