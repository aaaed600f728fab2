/* Stands in for the sh of Git for Windows, which cannot fork under Wine.
   It runs only what git asks of it for a local fetch: sh -c "git-upload-pack 'PATH'". */
#include <wchar.h>
#include <windows.h>

int wmain(int count, wchar_t **words) {
    STARTUPINFOW startup = {sizeof startup};
    PROCESS_INFORMATION child;
    DWORD status;
    if (count < 3 || wcsncmp(words[2], L"git-", 4)) return 127;
    words[2][3] = L' ';
    for (wchar_t *at = words[2]; (at = wcschr(at, L'\''));) *at = L'"';
    if (!CreateProcessW(0, words[2], 0, 0, TRUE, 0, 0, 0, &startup, &child)) return 127;
    WaitForSingleObject(child.hProcess, INFINITE);
    GetExitCodeProcess(child.hProcess, &status);
    return status;
}
