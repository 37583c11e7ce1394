// The one function of bcryptprimitives.dll that wheels written in Rust call. Wine 8 lacks that library.
#include <windows.h>
#include <ntsecapi.h>

__declspec(dllexport) BOOL ProcessPrng(void *bytes, SIZE_T count) { return RtlGenRandom(bytes, (ULONG)count); }
