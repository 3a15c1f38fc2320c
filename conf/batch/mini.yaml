name: mini
size: 32
shuffle: true
drop_last: false
