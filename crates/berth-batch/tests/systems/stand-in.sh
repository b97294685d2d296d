#!/bin/sh
# Tests link a command's name to this file and put its body beside the link. A script written by a
# test could not be run while another thread's fork still held it open ("Text file busy").
PATH=/usr/bin:/bin
. "$0.body"
