subdir('cpp')
subdir('fuzz')
