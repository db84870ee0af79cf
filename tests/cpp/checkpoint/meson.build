sources = files('checkpointer_test.cpp')
