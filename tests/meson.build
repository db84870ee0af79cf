subdir('cpp')
subdir('cpp/graph')
subdir('cpp/transform')
subdir('fuzz')
