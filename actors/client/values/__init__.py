"""Users' values, checked and put into their stored form, and back. It needs no `codec`."""
