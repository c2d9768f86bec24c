/* Enough of libnvidia-ml for two GPUs, 40% and 90% busy, with 1 and 2 GiB in use. */
int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 2;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) {
    *device = index + 1;
    return 0;
}

int nvmlDeviceGetUtilizationRates(long device, unsigned *busy) {
    *busy = device == 1 ? 40 : 90;
    return 0;
}

int nvmlDeviceGetMemoryInfo(long device, unsigned long long *total_free_used) {
    total_free_used[2] = device << 30;
    return 0;
}
