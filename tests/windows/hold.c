// Keeps a file open as most programs do, in a way that forbids replacing it, until its input ends.
#include <stdio.h>

int main(int count, char **words) {
    if (count != 2 || !fopen(words[1], "r")) return 1;
    puts("open");
    fflush(stdout);
    getchar();
    return 0;
}
